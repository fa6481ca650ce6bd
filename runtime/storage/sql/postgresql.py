"""PostgreSQL, through psycopg."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from time import monotonic
from typing import Any

import anyio
import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Double, event, func, literal_column, select, text
from sqlalchemy.engine import ExceptionContext

from runtime.errors import StorageError
from runtime.storage.addresses import Address, take_tls_mode
from runtime.storage.base import POLL_INTERVAL, LockedError, RolledBackError
from runtime.storage.sql import pipeline
from runtime.storage.sql.database import (
    IDLE_TIMEOUT,
    LOCK_TIMEOUT,
    NETWORK_TIMEOUT,
    Database,
    server_engines,
)
from runtime.storage.sql.patience import MIGRATION_DEADLINE, Patience, take_deadline

_MIGRATION_LOCK = int.from_bytes(b"runtime_")
# A unique violation, a serialization failure and a deadlock.
_RACES = {"23505", "40001", "40P01"}
# The SQLSTATE classes for bad data, a violated constraint and an exceeded limit.
_CONTENT_ERRORS = ("22", "23", "54")
# Look for notices after this many seconds even if LISTEN has reported none.
_BACKSTOP = 1.0
_WRITER_SETTINGS = {
    "idle_in_transaction_session_timeout": IDLE_TIMEOUT,
    # This one ends a client that stops while the server is sending to it.
    "tcp_user_timeout": IDLE_TIMEOUT,
    "lock_timeout": LOCK_TIMEOUT,
}
_SET_FOR_SESSION, _SET_FOR_TRANSACTION = (
    [f"SET {scope} {name} = '{seconds}s'" for name, seconds in _WRITER_SETTINGS.items()]
    for scope in ("SESSION", "LOCAL")
)
# Long enough for another's ordinary commit to end. It also covers a session that is being inserted.
_WAIT_BRIEFLY = text("SET LOCAL lock_timeout = '50ms'")
_WAIT_LONG = text(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s'")
# A pooler hides which backend is ours, so there any slow statement of this application counts.
_IS_RUNNING = """
    SELECT 1 FROM pg_stat_activity
    WHERE pid = coalesce(%s::int, pid) AND pid <> pg_backend_pid()
    AND datname = current_database() AND application_name = current_setting('application_name')
    AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'
    AND query_start < clock_timestamp() - interval '0.1 s'
"""


class _Connection(psycopg.Connection[Any]):
    """A connection that does not wait for ever for a silent server."""

    patience: Patience
    # Whether a pooler such as PgBouncer may give each transaction a different backend.
    is_pooled = True

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        try:
            return super().wait(self._watched(gen), *args, **options)
        except TimeoutError as error:
            self.close()
            raise psycopg.OperationalError(str(error)) from None

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg sends in what the socket is ready for, or 0 after each 0.1 s of nothing."""
        patience = self.patience
        patience.note_progress()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    patience.note_progress()
                else:
                    patience.note_silence(monotonic())
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


def _driver(connection: Connection) -> _Connection:
    driver = connection.connection.dbapi_connection
    assert isinstance(driver, _Connection)
    return driver


def _is_running(settings: dict[str, Any], backend: int | None) -> bool:
    try:
        with closing(_Connection.connect(**settings)) as connection:
            connection.patience = Patience(NETWORK_TIMEOUT, lambda: False)
            return connection.execute(_IS_RUNNING, [backend]).fetchone() is not None
    except psycopg.Error:
        return False


class _WholeQueries(psycopg.ClientCursor[Any]):
    """Sends each request as one message, so that a client which stops is always seen as idle.

    Partway through the extended protocol or a pipeline, the server counts the client as active:
    no time-out runs, and its locks are held for as long as it is paused.
    """

    def executemany(self, query: Any, params_seq: Iterable[Any], **_: object) -> None:
        self.execute(";".join(_render(self, query, list(params_seq))))


def _render(cursor: _WholeQueries, statement: str, values: Sequence[Any]) -> list[str]:
    return [cursor.mogrify(statement, each) for each in values]


def _drop_if_stuck(context: ExceptionContext) -> None:
    """Drop a connection that psycopg still thinks is healthy, but a reset left mid-query."""
    link = context.connection
    if link is not None and not (context.is_disconnect or link.invalidated or link.closed):
        context.is_disconnect = _driver(link).info.transaction_status is TransactionStatus.ACTIVE


class Postgresql(Database):
    clock = literal_column("extract(epoch FROM clock_timestamp())::float8", Double)

    def __init__(self, location: str) -> None:
        self._address = Address.parse(location)
        self.name = f"PostgreSQL at {self._address!r}"
        servers, user, password, database, options = self._address
        options = dict(options)
        self._deadline = take_deadline(options)
        self._is_declared_pooled = options.pop("pgbouncer", "").lower() in ("true", "1")
        self._settings: dict[str, Any] = {
            "host": ",".join(each.host or "" for each in servers) or None,
            "port": ",".join(str(each.port or "") for each in servers)
            if any(each.port for each in servers)
            else None,
            # Pass over a standby.
            "target_session_attrs": "read-write" if len(servers) > 1 else None,
            "user": user,
            "password": password,
            "dbname": database or None,
            "sslmode": take_tls_mode(options),
            "application_name": "session-runtime",
            "connect_timeout": NETWORK_TIMEOUT,
            "keepalives_idle": NETWORK_TIMEOUT,
            "keepalives_interval": NETWORK_TIMEOUT,
            "tcp_user_timeout": LOCK_TIMEOUT * 1000,
            **options,
            "autocommit": True,
        }
        # We send BEGIN ourselves, since psycopg would spend a round trip on it.
        self.reader, self.writer = server_engines(
            "postgresql+psycopg://", self._connect, "AUTOCOMMIT"
        )
        pipeline.install(self.writer, _render)
        for engine in (self.reader, self.writer):
            event.listen(engine, "handle_error", _drop_if_stuck)
            event.listen(engine, "invalidate", self._suspect_listener)
        self._listener: _Connection | None = None
        self._listener_is_suspect = False

    def _connect(self, writes: bool) -> _Connection:
        connection = _Connection.connect(**self._settings)
        try:
            self._set_up(connection, writes)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, connection: _Connection, writes: bool) -> None:
        connection.patience = Patience(self._deadline, lambda: False)
        # A pooler makes up the process id that it announces.
        backend = connection.info.backend_pid
        real = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
        connection.is_pooled = pooled = self._is_declared_pooled or real != (backend,)
        is_running = partial(_is_running, self._settings, None if pooled else backend)
        connection.patience = Patience(self._deadline, is_running)
        # Behind a pooler nothing may outlast a transaction: no LISTEN, PREPARE or SET SESSION.
        self.wakes_waiters = not pooled
        if pooled:
            connection.prepare_threshold = None
        if writes:
            connection.cursor_factory = _WholeQueries
            if not pooled:
                connection.execute(";".join(_SET_FOR_SESSION))

    def begin(self, connection: Connection) -> None:
        settings = _SET_FOR_TRANSACTION if _driver(connection).is_pooled else ()
        pipeline.start(connection, "BEGIN ISOLATION LEVEL READ COMMITTED", *settings)

    def wait_briefly(self, connection: Connection) -> None:
        pipeline.defer(connection, _WAIT_BRIEFLY)

    @contextmanager
    def migrating(self, connection: Connection) -> Iterator[None]:
        self.begin(connection)
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        # Well under the server's deadlock_timeout, so in a deadlock we are the one to yield.
        connection.exec_driver_sql("SET LOCAL lock_timeout = '200ms'")
        patience = _driver(connection).patience
        patience.deadline = max(self._deadline, MIGRATION_DEADLINE)
        try:
            yield
        finally:
            patience.deadline = self._deadline

    def table_was_busy(self, error: BaseException | None) -> bool:
        return isinstance(error, psycopg.errors.LockNotAvailable)

    def lost_a_race(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) in _RACES

    def was_refused(self, error: BaseException) -> bool:
        return isinstance(error, psycopg.errors.IdleInTransactionSessionTimeout)

    def explain(self, error: BaseException) -> StorageError:
        is_content_error = (getattr(error, "sqlstate", None) or "").startswith(_CONTENT_ERRORS)
        kind = (
            LockedError
            if isinstance(error, psycopg.errors.LockNotAvailable)
            else RolledBackError
            if is_content_error or not isinstance(error, psycopg.Error)
            else StorageError
        )
        return kind(f"{self.name} reported an error: {self._address.redact(error)}.")

    def wake(self, connection: Connection, processes: Collection[int]) -> None:
        # All commits that notify queue for one lock, which is no sign of a held session.
        pipeline.defer(connection, _WAIT_LONG)
        calls = (func.pg_notify(f"runtime_{each}", "") for each in processes)
        pipeline.defer(connection, select(*calls))

    async def wait_for_notice(self, process: int) -> None:
        if self._listener_is_suspect:
            self._listener_is_suspect = False
            self._stop_listening()
        if not self.wakes_waiters:
            await anyio.sleep(POLL_INTERVAL)
            return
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
        if not self._listener.is_pooled:
            self._listener.execute(f"LISTEN runtime_{process:d}")

    def _suspect_listener(self, *_: object) -> None:
        """Another connection was lost. If the listener went silent too, nothing else would tell."""
        self._listener_is_suspect = True

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def dispose(self) -> None:
        self._stop_listening()
        super().dispose()
