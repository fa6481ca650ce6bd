"""The load benchmark behind `session-runtime bench`. It uses only the runtime's public API."""
