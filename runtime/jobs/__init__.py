"""Background work on conversations: actors that ask the registry, and never write."""
