"""Small building blocks on anyio that every layer may use. They know nothing of conversations."""
