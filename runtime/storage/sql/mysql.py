"""MySQL and MariaDB, through PyMySQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pymysql
from pymysql.constants import CLIENT, ER
from sqlalchemy import Connection, Double, func, literal_column, select

from runtime.errors import InvalidInputError, StorageError
from runtime.storage.addresses import Address
from runtime.storage.base import RolledBackError
from runtime.storage.sql.database import (
    IDLE_TIMEOUT,
    LOCK_TIMEOUT,
    NETWORK_TIMEOUT,
    Database,
    server_engines,
)

_OPTIONS = {"unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "charset"}
_RACES = {ER.DUP_ENTRY, ER.LOCK_DEADLOCK}
_CONTENT_ERRORS = {
    ER.DUP_ENTRY,
    ER.DATA_TOO_LONG,
    ER.NET_PACKET_TOO_LARGE,
    ER.WARN_DATA_OUT_OF_RANGE,
}
# A client can stop between requests, in the middle of one, or in the middle of an answer.
_IDLE_SETTINGS = ("wait_timeout", "net_read_timeout", "net_write_timeout")
_MIGRATION_LOCK = func.concat("runtime_", func.md5(func.database()))


def _code(error: BaseException | None) -> object:
    return error.args[0] if isinstance(error, pymysql.Error) and error.args else None


class Mysql(Database):
    clock = literal_column("UNIX_TIMESTAMP(SYSDATE(6))", Double)

    def __init__(self, location: str) -> None:
        self._address = Address.parse(location)
        if not self._address.database or self._address.options.keys() - _OPTIONS:
            raise InvalidInputError(
                "A MySQL URL is mysql://user:password@host:port/database, "
                f"and its options are {', '.join(sorted(_OPTIONS))}."
            )
        self.name = f"MySQL at {self._address!r}"
        self.reader, self.writer = server_engines("mysql+pymysql://", self._connect)

    def _connect(self, writes: bool) -> Any:
        host, port, user, password, database, options = self._address
        settings: dict[str, Any] = {**options, "charset": "utf8mb4"}
        if "ssl_ca" in options:
            settings.update(ssl_verify_cert=True, ssl_verify_identity=True)
        # Only MariaDB can time out a transaction as such. Both can time out an idle connection.
        idle = "".join(f", {name} = {IDLE_TIMEOUT}" for name in _IDLE_SETTINGS) if writes else ""
        return pymysql.connect(
            host=host,
            port=port or 3306,
            user=user,
            password=(password or "").encode(),
            database=database,
            connect_timeout=NETWORK_TIMEOUT,
            read_timeout=4 * LOCK_TIMEOUT,
            write_timeout=LOCK_TIMEOUT,
            client_flag=CLIENT.FOUND_ROWS,
            init_command=(
                # By default only the first 1,024 bytes of a path would decide its order.
                "SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES', max_sort_length = 4096, "
                f"innodb_lock_wait_timeout = {LOCK_TIMEOUT}{idle}"
            ),
            **settings,
        )

    @contextmanager
    def migrating(self, connection: Connection) -> Iterator[None]:
        if not connection.scalar(select(func.get_lock(_MIGRATION_LOCK, 3 * LOCK_TIMEOUT))):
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
        return kind(f"{self.name} reported an error: {self._address.redact(error)}.")
