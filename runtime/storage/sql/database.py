"""What differs between SQL databases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import anyio
from sqlalchemy import ColumnElement, Connection, Engine, create_engine

from runtime.errors import StorageError
from runtime.storage.base import POLL_INTERVAL, READ_SLOTS
from runtime.storage.sql.process_locks import ProcessLocks

# A server ends a transaction that is idle for this long, so a paused process frees its locks.
IDLE_TIMEOUT = 5
LOCK_TIMEOUT = 15
NETWORK_TIMEOUT = 5
# Both lanes of `fair_reads.py`, and one more, so that the runtime's own reads wait for no tenant's.
READERS = 2 * READ_SLOTS + 1


class Database(ABC):
    # Safe to show: it holds no password.
    name: str
    reader: Engine
    writer: Engine
    # The database's clock, in seconds since the Unix epoch.
    clock: ColumnElement[float]
    concurrent_writers: bool = True
    wakes_waiters: bool = False
    # Whether `wait_briefly` has an effect. Where it has none, sessions are locked with NOWAIT.
    can_wait_briefly: bool = True
    # Whether COMMIT needs a request of its own.
    commits_alone: bool = False
    # Only a database whose processes all share one kernel has these.
    locks: ProcessLocks | None = None

    def prepare(self, connection: Connection) -> None:  # noqa: B027
        """Set the database up, once it is known not to come from a newer version."""

    def begin(self, connection: Connection) -> None:  # noqa: B027
        """Begin a transaction that will write. End it with `pipeline.commit`."""

    def wait_briefly(self, connection: Connection) -> None:  # noqa: B027
        """Make this transaction give up soon on another's lock, with a `LockedError`."""

    @abstractmethod
    def migrating(self, connection: Connection) -> AbstractContextManager[None]:
        """Keep other processes from migrating. The caller commits inside it.

        Everyone's queries queue behind a statement that waits to alter a table, so inside this
        block a statement waits only briefly for its lock.
        """

    def table_was_busy(self, error: BaseException | None) -> bool:
        """Whether a statement inside `migrating` gave up waiting for its table."""
        return False

    @abstractmethod
    def explain(self, error: BaseException) -> StorageError:
        """Translate a driver's error into one that names the cause and the fix."""

    def lost_a_race(self, error: BaseException) -> bool:
        """Whether the transaction was rolled back in favour of another, and can run again."""
        return False

    def was_refused(self, error: BaseException) -> bool:
        """Whether an error that costs us the connection also proves that nothing was committed."""
        return False

    def check_files(self) -> None:  # noqa: B027
        """Raise `StorageError` if the database's files are no longer those that we opened."""

    def request_scrub(self) -> None:  # noqa: B027
        """Note that deleted rows may have left their text in our files."""

    def scrub_if_due(self) -> None:  # noqa: B027
        """Remove that text, unless a reader prevents it for now. It may raise `StorageError`."""

    def wake(self, connection: Connection, processes: Collection[int]) -> None:  # noqa: B027
        """Make these processes look at their notices when the transaction commits."""

    async def wait_for_notice(self, process: int) -> None:
        await anyio.sleep(POLL_INTERVAL)

    def dispose(self) -> None:
        self.reader.dispose()
        self.writer.dispose()
        if self.locks:
            self.locks.close()


def server_engines(url: str, connect: Callable[[bool], Any], isolation: str) -> Iterator[Engine]:
    """Give the reader, then the writer. `connect` is told whether its connection will write.

    `isolation` is the writer's. Its transactions must be READ COMMITTED, so that each statement
    after the row locks sees what their last holder committed.
    """
    for writes in (False, True):
        yield create_engine(
            url,
            creator=lambda writes=writes: connect(writes),
            isolation_level=isolation if writes else "AUTOCOMMIT",
            skip_autocommit_rollback=not writes,
            pool_reset_on_return=None,
            pool_size=READERS,
            pool_use_lifo=True,
            hide_parameters=True,
        )
