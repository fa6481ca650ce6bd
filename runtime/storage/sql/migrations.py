"""Bring a database to the current schema, one version at a time.

Version N is made from the one before by `upgrade` in `versions/vN.py`.
"""

from importlib import import_module
from time import monotonic, sleep

from sqlalchemy import Connection, func, inspect, select
from sqlalchemy.exc import DBAPIError

from runtime.errors import StorageError
from runtime.storage.base import FORMAT_VERSION, Migration, newer_schema, no_schema
from runtime.storage.sql.database import Database
from runtime.storage.sql.schema import versions

# How long to keep trying while a table is busy, and how long to let others work between tries.
_BUSY_TIMEOUT = 30.0
_BUSY_PAUSE = 1.0


def _stored_version(connection: Connection, database: Database) -> int:
    if not inspect(connection).has_table(versions.name):
        return 0
    version: int = connection.scalar(select(func.max(versions.c.version))) or 0
    if version > FORMAT_VERSION:
        raise newer_schema(database.name, version, FORMAT_VERSION)
    return version


def migrate(connection: Connection, database: Database, create: bool) -> Migration:
    version = _stored_version(connection, database)
    if not version and not create:
        raise no_schema(database.name)
    database.prepare(connection)
    connection.rollback()
    if version == FORMAT_VERSION:
        return Migration(version, FORMAT_VERSION)

    deadline = monotonic() + _BUSY_TIMEOUT
    while True:
        try:
            return _upgrade(connection, database)
        except DBAPIError as error:
            if not database.table_was_busy(error.orig):
                raise
        connection.rollback()
        if monotonic() >= deadline:
            raise StorageError(
                f"{database.name} cannot be migrated while a long transaction, such as a backup, "
                "is using its tables. Try again when that has ended."
            )
        sleep(_BUSY_PAUSE)


def _upgrade(connection: Connection, database: Database) -> Migration:
    # Alembic is slow to import, and most starts need no migration.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations

    # Imported before the lock too, so that the transaction is never idle for long.
    steps = {
        n: import_module(f"runtime.storage.sql.versions.v{n}") for n in range(1, FORMAT_VERSION + 1)
    }
    with database.migrating(connection):
        operations = Operations(MigrationContext.configure(connection))
        # Read again under the lock: another process may have got here first.
        version = _stored_version(connection, database)
        for step in range(version + 1, FORMAT_VERSION + 1):
            steps[step].upgrade(operations)
            connection.execute(versions.insert().values(version=step))
        connection.commit()
    return Migration(version, FORMAT_VERSION)
