"""Frozen values and protocols that every layer shares. Nothing here imports from above."""
