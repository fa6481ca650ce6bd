"""Immutable values, and the protocols of models, which every layer shares."""
