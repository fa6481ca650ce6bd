"""Tools that live on MCP servers.

`server.py` is what the host declares. At the start of a run, `toolbox.py` turns each server's list
into ordinary `Tool`s. They borrow a connection from `pool.py` for each call. A connection is an
actor, in `connection.py`, and only `client.py` and `results.py` import the SDK.
"""
