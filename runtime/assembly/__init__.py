"""Builds the parts of a runtime, starts them and stops them."""
