"""Know at once that a process on this machine has died, from a lock that the kernel drops.

Each process holds a lock on a file of its own beside the database, `chats.db-live-<its id>`. The
lock belongs to one open file, so runtimes in one process see each other's, and a backup that reads
the file does not drop it.

Only one thing proves a death: the very file that the process locked is there, and is not locked.
A process writes the file's inode number into it, once it has the lock. A file that is missing,
unreadable, still empty or a copy proves nothing, and its process is judged by its silence.

So it is safe to delete a file at any time. A process that lives makes another at its next beat.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor

# The open files that hold this process's locks, for all of its databases.
_held: dict[Path, int] = {}


def _close_inherited() -> None:
    # A forked child shares these locks, and would make its dead parent look alive.
    while _held:
        with suppress(OSError):
            os.close(_held.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _identity(descriptor: int) -> bytes:
    return b"%d." % os.fstat(descriptor).st_ino


class ProcessLocks:
    """The lock files of one database. Its methods block, and none raises `OSError`."""

    def __init__(self, database: Path) -> None:
        # Like SQLite's own files, ours are beside the real file and not beside a link to it.
        real = Path(os.path.realpath(database))
        self._folder, self._prefix = real.parent, f"{real.name}-live-"
        self._ours: set[int] = set()

    def _path(self, process: int) -> Path:
        return self._folder / f"{self._prefix}{process:016x}"

    def hold(self, process: int) -> None:
        """Lock the file of `process`, unless it is locked and still in its place."""
        path = self._path(process)
        with suppress(OSError):
            if path in _held and os.path.samestat(os.fstat(_held[path]), path.stat()):
                return
        self.remove(process)
        with suppress(OSError):
            descriptor = _held[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
            self._ours.add(process)
            if lock_descriptor(descriptor, blocking=False):
                os.write(descriptor, _identity(descriptor))

    def has_died(self, process: int) -> bool:
        try:
            with self._path(process).open("rb", buffering=0) as file:
                is_original = file.read(32) == _identity(file.fileno())
                return is_original and lock_descriptor(file.fileno(), blocking=False)
        except OSError:
            return False

    def with_files(self) -> set[int]:
        """List the processes that have a file."""
        pattern = re.compile(f"{re.escape(self._prefix)}([0-9a-f]{{16}})")
        try:
            matches = [pattern.fullmatch(path.name) for path in self._folder.iterdir()]
        except OSError:
            return set()
        return {int(match[1], 16) for match in matches if match}

    def remove(self, process: int) -> None:
        # Windows cannot delete an open file. Elsewhere the lock outlasts the name, so that nobody
        # finds the file unlocked.
        if os.name == "nt":
            self._unlock(process)
        with suppress(OSError):
            self._path(process).unlink()
        self._unlock(process)

    def close(self) -> None:
        """Leave unlocked the files of processes that could not retire, so that peers know."""
        for process in list(self._ours):
            self._unlock(process)

    def _unlock(self, process: int) -> None:
        if process in self._ours:
            self._ours.remove(process)
            with suppress(KeyError, OSError):
                os.close(_held.pop(self._path(process)))
