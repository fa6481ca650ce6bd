"""Feeds: what happens in a session or a scope, whichever process does it."""
