"""The gates between storage and the prompt, as pure functions."""
