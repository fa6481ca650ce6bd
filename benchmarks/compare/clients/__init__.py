"""One module for each way to take a turn.

Each has `connect(args, database)`, an async context manager. It gives
`ask(session, question, show)`, which takes one turn and calls `show` with each piece of the reply.
"""
