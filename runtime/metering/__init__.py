"""Counts the tokens of every model call, and holds tenants and users to their quotas."""
