"""Runs short, stateless tasks in a bounded number of slots, in a fair order."""
