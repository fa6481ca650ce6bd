"""Decides which work gets a slot next, fairly between tenants and within the rate limits."""
