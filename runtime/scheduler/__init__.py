"""Decides which work gets a slot next, fairly between tenants and within the rate limits.

Begin with `scheduler.py`, which explains the policy. `slots.py` runs that policy on an event loop.
"""
