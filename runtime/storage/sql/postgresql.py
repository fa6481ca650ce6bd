"""PostgreSQL, through psycopg."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Double, event, func, literal_column, select
from sqlalchemy.engine import ExceptionContext

from runtime.errors import StorageError
from runtime.storage.addresses import Address
from runtime.storage.base import POLL_INTERVAL, RolledBackError
from runtime.storage.sql.database import (
    IDLE_TIMEOUT,
    LOCK_TIMEOUT,
    NETWORK_TIMEOUT,
    Database,
    server_engines,
)

_MIGRATION_LOCK = int.from_bytes(b"runtime_")
# A unique violation, a serialization failure and a deadlock.
_RACES = {"23505", "40001", "40P01"}
# The SQLSTATE classes for bad data, a violated constraint and an exceeded limit.
_CONTENT_ERRORS = ("22", "23", "54")
# Look for notices after this many seconds even if LISTEN has reported none.
_BACKSTOP = 1.0


class _WholeQueries(psycopg.ClientCursor[Any]):
    """Sends each request as one message, so that a client which stops is always seen as idle.

    Partway through the extended protocol or a pipeline, the server counts the client as active:
    no time-out runs, and its locks are held for as long as it is paused.
    """

    def executemany(self, query: Any, params_seq: Iterable[Any], **_: object) -> None:
        self.execute(";".join(self.mogrify(query, each) for each in params_seq))


def _drop_if_stuck(context: ExceptionContext) -> None:
    """Drop a connection that psycopg still thinks is healthy, but a reset left mid-query."""
    link = context.connection
    if link is not None and not (context.is_disconnect or link.invalidated or link.closed):
        driver: Any = link.connection.dbapi_connection
        context.is_disconnect = driver.info.transaction_status is TransactionStatus.ACTIVE


class Postgresql(Database):
    wakes_waiters = True
    clock = literal_column("extract(epoch FROM clock_timestamp())::float8", Double)

    def __init__(self, location: str) -> None:
        self._address = Address.parse(location)
        self.name = f"PostgreSQL at {self._address!r}"
        self.reader, self.writer = server_engines("postgresql+psycopg://", self._connect)
        for engine in (self.reader, self.writer):
            event.listen(engine, "handle_error", _drop_if_stuck)
        self._listener: psycopg.Connection[Any] | None = None

    def _connect(self, writes: bool) -> "psycopg.Connection[Any]":
        host, port, user, password, database, options = self._address
        settings: dict[str, Any] = {
            "host": host,
            "port": port,
            "user": user,
            "password": password,
            "dbname": database or None,
            "application_name": "session-runtime",
            "connect_timeout": NETWORK_TIMEOUT,
            "keepalives_idle": NETWORK_TIMEOUT,
            "keepalives_interval": NETWORK_TIMEOUT,
            "tcp_user_timeout": LOCK_TIMEOUT * 1000,
            **options,
        }
        connection = psycopg.connect(**settings, autocommit=True)
        if writes:
            connection.cursor_factory = _WholeQueries
            connection.execute(
                f"SET idle_in_transaction_session_timeout = '{IDLE_TIMEOUT}s';"
                # This one ends a client that stops while the server is sending to it.
                f"SET tcp_user_timeout = '{IDLE_TIMEOUT}s';"
                f"SET lock_timeout = '{LOCK_TIMEOUT}s'"
            )
        return connection

    @contextmanager
    def migrating(self, connection: Connection) -> Iterator[None]:
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        # Well under the server's deadlock_timeout, so in a deadlock we are the one to yield.
        connection.exec_driver_sql("SET LOCAL lock_timeout = '200ms'")
        yield

    def table_was_busy(self, error: BaseException | None) -> bool:
        return isinstance(error, psycopg.errors.LockNotAvailable)

    def lost_a_race(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) in _RACES

    def explain(self, error: BaseException) -> StorageError:
        is_content_error = (getattr(error, "sqlstate", None) or "").startswith(_CONTENT_ERRORS)
        kind = (
            RolledBackError
            if is_content_error or not isinstance(error, psycopg.Error)
            else StorageError
        )
        return kind(f"{self.name} reported an error: {self._address.redact(error)}.")

    def wake(self, connection: Connection, processes: Collection[int]) -> None:
        connection.execute(select(*(func.pg_notify(f"runtime_{each}", "") for each in processes)))

    async def wait_for_notice(self, process: int) -> None:
        try:
            if self._listener is None:
                # Not on the default limiter, which the host's threads may have filled.
                limiter = anyio.CapacityLimiter(1)
                await anyio.to_thread.run_sync(self._listen, process, limiter=limiter)
                return  # A notice may have come before we listened.
            link = self._listener.pgconn
            with anyio.move_on_after(_BACKSTOP):
                await anyio.wait_readable(link.socket)
            link.consume_input()
            while link.notifies():
                pass
        except psycopg.Error:
            self._stop_listening()
            await anyio.sleep(POLL_INTERVAL)

    def _listen(self, process: int) -> None:
        self._listener = self._connect(False)
        self._listener.execute(f"LISTEN runtime_{process:d}")

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def dispose(self) -> None:
        self._stop_listening()
        super().dispose()
