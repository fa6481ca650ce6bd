"""Look after the files of an SQLite database: the main file, its log (WAL) and the log's index.

They must stay in place. SQLite goes on writing to an open file that has lost its name, and reports
success. So each transaction compares the files that have the names now with those that we opened.
One connection stays open throughout. It keeps SQLite from deleting the log, and the kernel from
giving the same inode to another file.

They must lose deleted text. `secure_delete` overwrites it, but in new pages of the log. The old
pages stay until the log is copied into the main file and truncated, which we call *scrubbing*. Any
reader can prevent that, so a scrub does not wait for one. It stays due, and is tried at each beat.
"""

import os
import sqlite3
import threading
from contextlib import suppress
from pathlib import Path

from runtime.errors import StorageError
from runtime.storage.base import LastingStorageError

# Long enough for the runtime's own reads to end. Writers wait meanwhile.
_READER_WAIT_MS = 50


class SqliteFiles:
    """Its methods block. They do nothing before `hold` or after `close`."""

    def __init__(self, path: Path) -> None:
        real = os.path.realpath(path)
        self._names = str(path), f"{real}-wal", f"{real}-shm"
        # A process that closes with a scrub still due leaves this file, and another takes over.
        self._reminder = Path(f"{real}-scrub")
        self._opened: dict[str, os.stat_result] = {}
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._is_out_of_place = False
        self._is_scrub_due = False
        self._pages_copied: int | None = None

    def hold(self, connection: sqlite3.Connection) -> None:
        """Keep `connection` until `close`, and remember which files it has open."""
        self._connection = connection
        connection.execute("PRAGMA schema_version").fetchall()  # The first read opens the log.
        connection.execute(f"PRAGMA busy_timeout = {_READER_WAIT_MS}").fetchall()
        self._opened = {name: os.stat(name) for name in self._names if os.path.exists(name)}

    def check(self) -> None:
        """Raise unless each file is still in its place."""
        for name, opened in self._opened.items():
            try:
                if os.path.samestat(os.stat(name), opened):
                    continue
                fate = "was replaced"
            except OSError as error:
                is_gone = isinstance(error, FileNotFoundError)
                fate = "was deleted or moved" if is_gone else f"is out of reach ({error.strerror})"
            # Empty the log into the file that we opened. A moved file then has every commit, and
            # the log cannot be applied to a replacement. Only once: a process that opens the
            # replacement will use this same log.
            if not self._is_out_of_place:
                self._is_out_of_place = True
                with suppress(sqlite3.Error):
                    self._empty_log()
            raise LastingStorageError(
                f"The SQLite file {name} {fate} while it was in use. Restart the runtime."
            )
        self._is_out_of_place = False

    def request_scrub(self) -> None:
        self._is_scrub_due = True

    def scrub_if_due(self) -> None:
        with suppress(OSError):
            self._reminder.unlink()
            self._is_scrub_due = True
        if not self._is_scrub_due:
            return
        self.check()
        # Cleared first, so that a request which comes meanwhile is kept.
        self._is_scrub_due = is_done = False
        try:
            is_done = self._empty_log()
        finally:
            if not is_done:
                self._is_scrub_due = True

    def _empty_log(self) -> bool:
        with self._lock:
            if self._connection is None:
                return False
            run = self._connection.execute
            # This does the copying, and blocks nobody.
            [(_, pages, copied)] = run("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            if copied < pages and copied == self._pages_copied:
                return False  # The reader of our last try is still there. Do not stop the writers.
            [(is_busy, _, copied)] = run("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._pages_copied = copied if is_busy else None
            return not is_busy

    def close(self) -> None:
        if self._connection is None:
            return
        with suppress(StorageError, sqlite3.Error):
            self.check()
            self.scrub_if_due()
        if self._is_scrub_due:
            with suppress(OSError):
                self._reminder.touch()
        with self._lock:
            self._connection.close()
            self._connection, self._opened = None, {}
