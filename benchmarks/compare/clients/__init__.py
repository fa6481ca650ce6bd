"""One module for each way to take a turn.

Each has `connect(args, database)`, an async context manager. It gives `ask(session, question)`,
which streams one reply and returns its text.
"""
