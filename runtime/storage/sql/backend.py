"""`Storage` on an SQL database. Statements run on threads, and errors are translated here."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio
from sqlalchemy import Connection
from sqlalchemy.exc import StatementError

from runtime.storage.base import Outcome, Scan, Storage, Write, apply_all
from runtime.storage.encoding import to_key
from runtime.storage.sql import batch, liveness, reads
from runtime.storage.sql.database import Database
from runtime.storage.sql.migrations import migrate
from runtime.values.errors import ClosedError, StorageError
from runtime.values.keys import SessionKey
from runtime.values.messages import Usage
from runtime.values.records import Claim, Marks, SessionRecord, StoredTurn

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

READERS = 4


def _commit(connection: Connection, process: int, writes: Sequence[Write[Any]]) -> list[Outcome]:
    ledgers = batch.load(connection, writes)
    outcomes = apply_all(ledgers, writes)
    batch.save(connection, ledgers.values(), process)
    return outcomes


class SqlStorage(Storage):
    def __init__(self, database: Database) -> None:
        self._database = database
        # Limiters of our own, so that the host's busy threads cannot hold up a commit.
        self._writer = anyio.CapacityLimiter(1)
        self._readers = anyio.CapacityLimiter(READERS)
        # A native asyncio cancellation frees the limiter while its thread reads on. This does not.
        self._reading = threading.Semaphore(READERS)
        self._closed = False

    @classmethod
    async def open(cls, database: Database) -> Self:
        storage = cls(database)
        try:
            await storage._read(migrate, database)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await storage.aclose()
            raise
        return storage

    def _run(self, writes: bool, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        if self._closed:
            raise ClosedError
        try:
            with self._database.engine.connect() as connection:
                if not writes:
                    return work(connection, *args)
                self._database.begin(connection)
                result = work(connection, *args)
                connection.commit()
                return result
        except StorageError:
            raise
        except Exception as error:
            cause = error.orig if isinstance(error, StatementError) and error.orig else error
            raise self._database.explain(cause) from cause

    async def _read(self, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        def read() -> T:
            with self._reading:
                return self._run(False, work, *args)

        return await anyio.to_thread.run_sync(read, limiter=self._readers)

    async def _write(self, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        return await anyio.to_thread.run_sync(
            lambda: self._run(True, work, *args), limiter=self._writer
        )

    async def commit(self, process: int, writes: Sequence[Write[Any]]) -> list[Outcome]:
        return await self._write(_commit, process, writes)

    async def session(self, key: SessionKey) -> SessionRecord | None:
        return await self._read(reads.session, key)

    async def turns(self, session_id: int, first: int, last: int) -> list[StoredTurn]:
        return await self._read(reads.turn_range, session_id, first, last)

    async def marks(self, session_id: int) -> Marks:
        return await self._read(reads.marks, session_id)

    async def scan(self, scan: Scan) -> list[SessionRecord]:
        return await self._read(reads.scan, scan)

    async def usage(self, owner: tuple[str, ...]) -> Usage:
        return await self._read(reads.usage, owner)

    async def recent_sessions(
        self, scope: tuple[str, str, str], limit: int | None, offset: int
    ) -> list[SessionRecord]:
        return await self._read(reads.recent_sessions, scope, limit, offset)

    async def beat(self, process: int) -> float:
        return await self._write(liveness.beat, process, self._database.clock)

    async def claims_of(self, process: int) -> list[tuple[SessionKey, Claim]]:
        return await self._read(liveness.claims_of, process)

    async def claims_of_silent(self, since: float) -> list[tuple[SessionKey, Claim]]:
        return await self._write(liveness.claims_of_silent, since)

    async def take_notices(self, process: int) -> set[SessionKey]:
        found = await self._read(liveness.notices_for, process)
        if found:
            await self._write(liveness.clear_notices, list(found))
        return {to_key(path) for path in found.values()}

    async def retire(self, process: int) -> None:
        await self._write(liveness.retire, process)

    async def aclose(self) -> None:
        self._closed = True
        await anyio.to_thread.run_sync(self._dispose, limiter=self._writer)

    def _dispose(self) -> None:
        # Callers' reads may still be on their threads, each with a connection.
        for _ in range(READERS):
            self._reading.acquire()
        self._reading.release(READERS)
        self._database.engine.dispose()
