"""SQLite: one file, in WAL mode, synced at each commit."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, Double, QueuePool, create_engine, literal_column
from sqlalchemy.exc import OperationalError

from runtime.errors import InvalidInputError, StorageError
from runtime.storage.base import LastingStorageError, RolledBackError
from runtime.storage.sql.database import READERS, Database
from runtime.storage.sql.process_locks import ProcessLocks
from runtime.storage.sql.sqlite_files import SqliteFiles

LOCK_TIMEOUT = 5.0

_CAUSES = {
    sqlite3.SQLITE_BUSY: "is locked by another connection. End that one's transaction",
    sqlite3.SQLITE_NOTADB: "is not a database. Name an SQLite file, or one that does not exist yet",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup",
    sqlite3.SQLITE_READONLY: "is read-only. Make the file and its folder writable",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Name a file whose folder exists and is writable",
    sqlite3.SQLITE_FULL: "cannot grow, as the disk is full. Free some space",
    sqlite3.SQLITE_IOERR: "met an I/O error. The disk may be full, over its quota, or failing",
}
# A smaller transaction may succeed where one with these codes failed.
_CONTENT_ERRORS = {sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_FULL}
_LASTING_ERRORS = {sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_READONLY}


def _code(error: BaseException | None) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


class Sqlite(Database):
    concurrent_writers = False
    clock = literal_column("(julianday('now') - 2440587.5) * 86400.0", Double)

    def __init__(self, location: str) -> None:
        """`location` is what follows `sqlite://`."""
        if not location.startswith("/") or location in ("/", "/:memory:"):
            raise InvalidInputError(
                "An SQLite URL is 'sqlite:///relative.db' or 'sqlite:////absolute.db'. "
                "For storage that keeps nothing, use 'memory://'."
            )
        if "?" in location:
            raise InvalidInputError(
                "An SQLite URL takes no options: end it as 'sqlite:///chats.db'."
            )
        self._path = Path(location[1:]).expanduser().absolute()
        self.name = f"The SQLite file {self._path}"
        self.locks = ProcessLocks(self._path)
        self._files = SqliteFiles(self._path)
        self.reader = self.writer = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            pool_size=READERS + 1,
            pool_use_lifo=True,
            hide_parameters=True,
        )

    def _connect(self) -> sqlite3.Connection:
        self._files.check()  # Connecting would make a new, empty file.
        connection = sqlite3.connect(
            self._path, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def prepare(self, connection: Connection) -> None:
        # A change of journal mode does not always wait for a lock, as other statements do.
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                break
            except OperationalError as error:
                if _code(error.orig) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._files.hold(self._connect())

    def begin(self, connection: Connection) -> None:
        self._files.check()
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    @contextmanager
    def migrating(self, connection: Connection) -> Iterator[None]:
        self.begin(connection)
        yield

    def check_files(self) -> None:
        self._files.check()

    def request_scrub(self) -> None:
        self._files.request_scrub()

    def scrub_if_due(self) -> None:
        try:
            self._files.scrub_if_due()
        except sqlite3.Error as error:
            raise self.explain(error) from None

    def dispose(self) -> None:
        self._files.close()
        super().dispose()

    def explain(self, error: BaseException) -> StorageError:
        code = _code(error)
        kind = RolledBackError if code in _CONTENT_ERRORS or not code else StorageError
        kind = LastingStorageError if code in _LASTING_ERRORS else kind
        return kind(f"{self.name} {_CAUSES.get(code, f'reported an error: {error}')}.")
