"""Model calls in worker processes, for `open_runtime(call_workers=...)`.

`calls.py` decides where a call runs, by the rule in `packing.py`. `link.py` is the host's side of
one worker, `process.py` is the worker's, and `channel.py` is what passes between them.
"""
