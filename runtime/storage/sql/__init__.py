"""Storage in SQL databases: SQLAlchemy Core and sync drivers, on threads."""
