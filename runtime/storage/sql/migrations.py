"""Bring a database to the current schema, one version at a time."""

from importlib import import_module

from sqlalchemy import Connection, func, inspect, select

from runtime.storage.base import Migration, newer_schema, no_schema
from runtime.storage.sql.database import Database
from runtime.storage.sql.schema import versions

# Version N is made from the one before by `upgrade` in `versions/vN.py`.
VERSION = 1


def _stored_version(connection: Connection, database: Database) -> int:
    if not inspect(connection).has_table(versions.name):
        return 0
    version: int = connection.scalar(select(func.max(versions.c.version))) or 0
    if version > VERSION:
        raise newer_schema(database.name, version, VERSION)
    return version


def migrate(connection: Connection, database: Database, create: bool) -> Migration:
    version = _stored_version(connection, database)
    if not version and not create:
        raise no_schema(database.name)
    database.prepare(connection)
    connection.rollback()
    if version == VERSION:
        return Migration(version, VERSION)

    # Alembic is slow to import, and most starts need no migration.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations

    # Imported before the lock too, so that the transaction is never idle for long.
    steps = {n: import_module(f"runtime.storage.sql.versions.v{n}") for n in range(1, VERSION + 1)}
    with database.migrating(connection):
        operations = Operations(MigrationContext.configure(connection))
        # Read again under the lock: another process may have got here first.
        version = _stored_version(connection, database)
        for step in range(version + 1, VERSION + 1):
            steps[step].upgrade(operations)
            connection.execute(versions.insert().values(version=step))
        connection.commit()
    return Migration(version, VERSION)
