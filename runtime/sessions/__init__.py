"""The registry of sessions, their turns, and the handles that callers hold."""
