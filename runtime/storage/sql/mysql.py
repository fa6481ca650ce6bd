"""MySQL and MariaDB, through PyMySQL."""

import hashlib
import io
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

import pymysql
from pymysql.constants import CLIENT, ER
from sqlalchemy import Connection, Double, event, func, literal_column, select
from sqlalchemy.engine import ExceptionContext

from runtime.errors import InvalidInputError, StorageError
from runtime.storage.addresses import Address, Server, take_tls_mode
from runtime.storage.base import LockedError, RolledBackError
from runtime.storage.sql import pipeline
from runtime.storage.sql.database import (
    IDLE_TIMEOUT,
    LOCK_TIMEOUT,
    NETWORK_TIMEOUT,
    Database,
    server_engines,
)
from runtime.storage.sql.patience import MIGRATION_DEADLINE, Patience, take_deadline

_OPTIONS = {"unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "charset"}
_RACES = {ER.DUP_ENTRY, ER.LOCK_DEADLOCK}
# The second is MySQL's answer to NOWAIT. MariaDB gives the first.
_LOCKED = {ER.LOCK_WAIT_TIMEOUT, 3572}
_CONTENT_ERRORS = {
    ER.DUP_ENTRY,
    ER.DATA_TOO_LONG,
    ER.NET_PACKET_TOO_LARGE,
    ER.WARN_DATA_OUT_OF_RANGE,
}
# A client can stop between requests, in the middle of one, or in the middle of an answer.
_IDLE_SETTINGS = ("wait_timeout", "net_read_timeout", "net_write_timeout")
_IS_RUNNING = """
    SELECT 1 FROM information_schema.processlist
    WHERE id = %s AND id <> CONNECTION_ID() AND command = 'Query'
    AND coalesce(state, '') NOT IN ('Sending to client', 'Writing to net')
"""
# How often a thread that waits for an answer looks at the time, in seconds.
_TICK = 0.5


def _code(error: BaseException | None) -> object:
    return error.args[0] if isinstance(error, pymysql.Error) and error.args else None


def _drop_if_read_only(context: ExceptionContext) -> None:
    """A failover has made this server a replica, so look for the primary again."""
    if _code(context.original_exception) == ER.OPTION_PREVENTS_STATEMENT:
        context.is_disconnect = True


def _is_running(settings: dict[str, Any], thread: int) -> bool:
    try:
        with closing(pymysql.connect(**settings, read_timeout=NETWORK_TIMEOUT)) as connection:
            return bool(connection.cursor().execute(_IS_RUNNING, [thread]))
    except (pymysql.Error, OSError):
        return False


def _tls_settings(mode: str | None, options: dict[str, str]) -> dict[str, Any]:
    """Take the certificates out of `options`. With no settings, PyMySQL uses TLS if it can."""
    ca, cert, key = (options.pop(f"ssl_{name}", None) for name in ("ca", "cert", "key"))
    if mode == "disable":
        return {"ssl_disabled": True}
    if not (ca or cert or key) and mode in (None, "allow", "prefer"):
        return {}
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert:
            context.load_cert_chain(cert, key)
    except OSError as error:
        raise StorageError(f"Cannot load ssl_ca, ssl_cert or ssl_key: {error}.") from None
    # The certificates that MySQL makes for itself do not pass the strict checks.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode == "verify-full" or (ca is not None and mode != "verify-ca")
    if not ca and mode not in ("verify-ca", "verify-full"):
        context.verify_mode = ssl.CERT_NONE
    return {"ssl": context}


class _PatientReader(io.RawIOBase):
    """Reads a socket, and goes on after each of its time-outs until `patience` runs out."""

    def __init__(self, source: socket.socket, patience: Patience) -> None:
        self._source = source
        self._patience = patience

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._patience.note_progress()
        while True:
            try:
                return self._source.recv_into(buffer)
            except TimeoutError as error:
                if error.errno:  # The kernel's own: the connection is gone.
                    raise
            self._patience.note_silence(monotonic())


class _Recorder(pymysql.cursors.Cursor):
    """Keeps what it would send. `executemany` still makes one statement of many inserted rows."""

    texts: list[str]

    def execute(self, query: Any, args: Any = None) -> int:
        if isinstance(query, str):
            self.texts.append(self.mogrify(query, args))
        else:  # PyMySQL 1.2.0 writes binary values raw, and encodes them back in this same way.
            self.texts.append(query.decode(errors="surrogateescape"))
        return 0


def _render(cursor: Any, statement: str, values: Sequence[Any]) -> list[str]:
    recorder = _Recorder(cursor.connection)
    recorder.texts = []
    recorder.executemany(statement, values)
    return recorder.texts


class Mysql(Database):
    # Its shortest wait is a second, which a turn could meet several times.
    can_wait_briefly = False
    clock = literal_column("UNIX_TIMESTAMP(SYSDATE(6))", Double)
    # It ends an idle transaction without a word. If the saves went with COMMIT, a process that had
    # been paused could not tell that they were not stored, and could not make them again.
    commits_alone = True

    def __init__(self, location: str) -> None:
        self._address = Address.parse(location)
        _, user, password, database, options = self._address
        options = dict(options)
        self._deadline = take_deadline(options)
        tls_mode = take_tls_mode(options)
        if not database or options.keys() - _OPTIONS:
            raise InvalidInputError(
                "A MySQL URL is mysql://user:password@host:port/database, and its options are "
                f"{', '.join(sorted({*_OPTIONS, 'ssl', 'statement_deadline'}))}."
            )
        self._settings: dict[str, Any] = {
            **_tls_settings(tls_mode, options),
            "unix_socket": options.get("unix_socket"),
            "user": user,
            "password": (password or "").encode(),
            "database": database,
            "charset": "utf8mb4",
            "connect_timeout": NETWORK_TIMEOUT,
            "write_timeout": LOCK_TIMEOUT,
        }
        self.name = f"MySQL at {self._address!r}"
        self.reader, self.writer = server_engines(
            "mysql+pymysql://", self._connect, "READ COMMITTED"
        )
        pipeline.install(self.writer, _render)
        event.listen(self.writer, "handle_error", _drop_if_read_only)

    def _connect(self, writes: bool) -> Any:
        """Connect to the first server that takes writes, or else to the last."""
        *others, last = self._address.servers
        for server in others:
            with suppress(pymysql.Error, OSError):
                connection = self._connect_to(server, writes)
                cursor = connection.cursor()
                if cursor.execute("SELECT 1 FROM DUAL WHERE @@read_only IN ('0', 'OFF')"):
                    return connection
                connection.close()
        return self._connect_to(last, writes)

    def _connect_to(self, server: Server, writes: bool) -> Any:
        settings = {**self._settings, "host": server.host, "port": server.port or 3306}
        # Only MariaDB can time out a transaction as such. Both can time out an idle connection.
        idle = "".join(f", {name} = {IDLE_TIMEOUT}" for name in _IDLE_SETTINGS) if writes else ""
        connection: Any = pymysql.connect(
            **settings,
            client_flag=CLIENT.FOUND_ROWS | (CLIENT.MULTI_STATEMENTS if writes else 0),
            read_timeout=LOCK_TIMEOUT,
            init_command=(
                # By default only the first 1,024 bytes of a path would decide its order.
                "SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES', max_sort_length = 4096, "
                f"innodb_lock_wait_timeout = {LOCK_TIMEOUT}{idle}"
            ),
        )
        is_running = partial(_is_running, settings, connection.thread_id())
        connection.patience = Patience(self._deadline, is_running)
        # PyMySQL's own reader cannot go on after a time-out, and there is no public way to swap it.
        connection._rfile.close()
        connection._rfile = io.BufferedReader(_PatientReader(connection._sock, connection.patience))
        connection._read_timeout = _TICK
        return connection

    def begin(self, connection: Connection) -> None:
        pipeline.start(connection)

    @contextmanager
    def migrating(self, connection: Connection) -> Iterator[None]:
        driver: Any = connection.connection.dbapi_connection
        driver.patience.deadline = max(self._deadline, MIGRATION_DEADLINE)
        # Released processes take the lock of this name. MySQL 9 has no MD5() to make it with.
        database = connection.execute(select(func.database())).scalar_one()
        lock = f"runtime_{hashlib.md5(database.encode(), usedforsecurity=False).hexdigest()}"
        if not connection.scalar(select(func.get_lock(lock, 3 * LOCK_TIMEOUT))):
            raise StorageError(f"{self.name} is being migrated by another process. Try again.")
        try:
            connection.exec_driver_sql("SET lock_wait_timeout = 1")  # The least that MySQL allows.
            yield
        finally:
            connection.invalidate()  # Closing it frees the lock, whatever state it is in.

    def table_was_busy(self, error: BaseException | None) -> bool:
        return _code(error) == ER.LOCK_WAIT_TIMEOUT

    def lost_a_race(self, error: BaseException) -> bool:
        return _code(error) in _RACES

    def explain(self, error: BaseException) -> StorageError:
        is_content_error = _code(error) in _CONTENT_ERRORS or not isinstance(
            error, pymysql.Error | OSError
        )
        kind = RolledBackError if is_content_error else StorageError
        if _code(error) in _LOCKED:
            kind = LockedError
        return kind(f"{self.name} reported an error: {self._address.redact(error)}.")
