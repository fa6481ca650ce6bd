"""`Storage` on an SQL database. Statements run on threads, and errors are translated here."""

import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import anyio
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, StatementError

from runtime.errors import ClosedError, StorageError
from runtime.storage.base import (
    DEFAULT_SILENCE,
    LANE_WIDTHS,
    READ_SLOTS,
    Beat,
    Lane,
    LockedError,
    Scan,
    Storage,
    Write,
    WriteOutcome,
    abandoned_read,
)
from runtime.storage.charges import ChargePage, ChargeRange, ChargeRow, Spent
from runtime.storage.encoding import path_range, to_key
from runtime.storage.faults import raises_only_storage_errors
from runtime.storage.news import News
from runtime.storage.sql import (
    batch,
    blobs,
    charges,
    liveness,
    pipeline,
    reads,
    reminders,
    vectors,
    watches,
)
from runtime.storage.sql.database import READERS, Database
from runtime.storage.sql.migrations import migrate
from runtime.storage.sql.process_locks import ProcessLocks
from runtime.values.embeddings import VectorMark
from runtime.values.keys import SessionKey
from runtime.values.messages import Usage
from runtime.values.records import Claim, Marks, SessionRecord, StoredTurn, Unclaimed

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_MAX_RACES = 10


@asynccontextmanager
async def open_sql(database: Database, create: bool) -> AsyncIterator[Storage]:
    storage = SqlStorage(database)
    try:
        await storage.migrate(create)
        yield storage
    finally:
        with anyio.CancelScope(shield=True):
            await storage.aclose()


@raises_only_storage_errors
class SqlStorage(Storage):
    turn_read_slots = READ_SLOTS

    def __init__(self, database: Database) -> None:
        self._database = database
        # Limiters of our own, so that the host's busy threads cannot hold up a commit.
        self._commit_limiter = anyio.CapacityLimiter(
            sum(LANE_WIDTHS.values()) if database.concurrent_writers else 1
        )
        # A write that waits for a paused process's locks must not stop our heartbeat.
        self._write_limiter, self._heartbeat_limiter, self._charges_limiter = (
            anyio.CapacityLimiter(1) if database.concurrent_writers else self._commit_limiter
            for _ in range(3)
        )
        self._read_limiter = anyio.CapacityLimiter(READERS)
        # A native asyncio cancellation frees the limiter while the thread is still reading. This
        # semaphore is held by the thread itself, so it counts the connections really in use.
        self._reading = threading.Semaphore(READERS)
        self._closed = False
        self._locks = database.locks
        self._may_have_stale_locks = True

    def _run(self, engine: Engine, commits: bool, work: Callable[[Connection], T]) -> T:
        """Run `work` again if it surely had no effect: it lost a race, or its connection."""
        database, tries, reconnected = self._database, 0, False
        while not self._closed:
            may_have_landed = False
            try:
                with engine.connect() as connection:
                    if commits:
                        database.begin(connection)
                    result = work(connection)
                    if commits:
                        if database.commits_alone:
                            pipeline.flush(connection)
                        may_have_landed = True
                        pipeline.commit(connection)
                    database.check_files()
                    return result
            except StorageError:
                raise
            except Exception as error:
                cause = error.orig if isinstance(error, StatementError) and error.orig else error
                lost = isinstance(error, DBAPIError) and error.connection_invalidated
                stale = lost and not reconnected
                reconnected |= lost
                tries += 1
                had_no_effect = not may_have_landed or database.was_refused(cause)
                may_retry = database.lost_a_race(cause) or (stale and had_no_effect)
                if tries > _MAX_RACES or not may_retry:
                    raise database.explain(cause) from None
        raise ClosedError

    async def _read(self, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        running: Future[None] = Future()

        def read() -> T:
            if not running.set_running_or_notify_cancel():
                raise ClosedError  # Its caller has left, so nobody sees this.
            try:
                with self._reading:
                    return self._run(self._database.reader, False, lambda each: work(each, *args))
            finally:
                running.set_result(None)

        try:
            return await anyio.to_thread.run_sync(read, limiter=self._read_limiter)
        finally:
            if not running.cancel() and not running.done():
                abandoned_read.set(running)

    async def _write(self, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        write = partial(self._run, self._database.writer, True, lambda each: work(each, *args))
        return await anyio.to_thread.run_sync(write, limiter=self._write_limiter)

    async def migrate(self, create: bool) -> None:
        work = partial(migrate, database=self._database, create=create)
        self.migration = await anyio.to_thread.run_sync(
            self._run, self._database.writer, False, work
        )

    async def commit(self, process: int, writes: Sequence[Write[Any]]) -> list[WriteOutcome]:
        return await self._commit(process, writes, waits=True)

    async def try_commit(
        self, process: int, writes: Sequence[Write[Any]]
    ) -> Sequence[WriteOutcome | None]:
        try:
            return await self._commit(process, writes, waits=writes[0].lane is not Lane.ORDINARY)
        except LockedError:
            return [None] * len(writes)

    async def _commit(
        self, process: int, writes: Sequence[Write[Any]], *, waits: bool
    ) -> list[WriteOutcome]:
        nowait = not waits and not self._database.can_wait_briefly
        early: batch.Applied | None = None
        if writes and writes[0].lane is Lane.BULK:
            # Applying it takes long, and a server ends a transaction that is idle for long.
            # This can wait for another's lock, so it must not take the thread that clears notices.
            load = partial(batch.load, writes=writes)
            loaded = await anyio.to_thread.run_sync(
                self._run, self._database.writer, True, load, limiter=self._commit_limiter
            )
            early = await anyio.to_thread.run_sync(
                batch.apply, loaded, writes, limiter=anyio.CapacityLimiter(1)
            )

        def work(connection: Connection) -> list[WriteOutcome]:
            if not waits:
                self._database.wait_briefly(connection)
            ledgers, outcomes = batch.apply(batch.load(connection, writes, nowait), writes, early)
            if any(ledger.dropped for ledger in ledgers.values()):
                self._database.request_scrub()
            if notified := batch.save(connection, ledgers.values(), process):
                self._database.wake(connection, notified)
            return outcomes

        return await anyio.to_thread.run_sync(
            self._run, self._database.writer, True, work, limiter=self._commit_limiter
        )

    async def session(self, key: SessionKey) -> SessionRecord | None:
        return await self._read(reads.session, key)

    async def turns(
        self, session_id: int, first: int, last: int, from_row: int = 0
    ) -> list[StoredTurn]:
        return await self._read(reads.turn_range, session_id, first, last, from_row)

    async def page_end(self, session_id: int, first: int, last: int) -> int:
        return await self._read(reads.page_end, session_id, first, last)

    async def marks(self, session_id: int) -> Marks:
        return await self._read(reads.marks, session_id)

    async def blob(self, session_id: int, blob_id: str) -> bytes | None:
        return await self._read(blobs.read, session_id, blob_id)

    async def vectors(
        self, session_id: int, model: int, digests: Sequence[int]
    ) -> dict[int, bytes]:
        return await self._read(vectors.read, session_id, model, digests)

    async def vector_marks(self, session_ids: Sequence[int]) -> dict[int, VectorMark]:
        return await self._read(vectors.marks, session_ids)

    async def scan(self, scan: Scan) -> list[SessionRecord]:
        return await self._read(reads.scan, scan)

    async def sessions(self, keys: Sequence[SessionKey]) -> list[SessionRecord]:
        return await self._read(reads.sessions_by_key, keys)

    async def usage_page(
        self, owner: tuple[str, ...], after: SessionKey | None
    ) -> tuple[Usage, SessionKey | None]:
        return await self._read(reads.usage_page, owner, after)

    async def recent_sessions(
        self, scope: tuple[str, str, str], limit: int, offset: int
    ) -> list[SessionRecord]:
        return await self._read(reads.recent_sessions, scope, limit, offset)

    async def _write_charges(self, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        write = partial(self._run, self._database.writer, True, lambda each: work(each, *args))
        return await anyio.to_thread.run_sync(write, limiter=self._charges_limiter)

    async def settle_charges(self, at: int, wait: bool = True) -> None:
        has_more = await self._read(charges.has_unsettled)
        while has_more:
            has_more, needs_scrub = await self._write_charges(charges.settle, at, not wait)
            if needs_scrub:
                self._database.request_scrub()

    async def charges(self, wanted: ChargeRange) -> ChargePage:
        return await self._read(charges.page, wanted)

    async def spent(self, process: int, wanted: ChargeRange) -> Spent:
        return await self._read(charges.spent, process, wanted)

    async def erase_charges(self, owner: tuple[str, ...], at: int) -> bool:
        return await self._write_charges(charges.erase, owner, at)

    async def restore_charges(self, rows: Sequence[ChargeRow]) -> None:
        await self._write_charges(charges.restore, rows)

    async def scrub(self) -> None:
        self._database.request_scrub()
        await anyio.to_thread.run_sync(self._database.scrub_if_due, limiter=self._write_limiter)

    async def beat(self, process: int, silence: float = DEFAULT_SILENCE) -> Beat:
        return await anyio.to_thread.run_sync(
            self._beat, process, silence, limiter=self._heartbeat_limiter
        )

    def _beat(self, process: int, silence: float) -> Beat:
        database = self._database
        work = partial(liveness.beat, process=process, silence=silence, clock=database.clock)
        beat = self._run(database.writer, True, work)
        if self._locks is None:
            return beat
        # The row comes before the file, so a file that is listed and then has no row is stale.
        self._locks.hold(process)
        if self._may_have_stale_locks:
            self._remove_stale_locks(self._locks)
            self._may_have_stale_locks = False
        if dead := self._run(database.reader, False, self._find_dead):
            database.request_scrub()  # One may have been due in a process that died.
        with suppress(StorageError):  # The beat has landed, and the next one tries again.
            database.scrub_if_due()
        return beat._replace(dead=dead)

    def _remove_stale_locks(self, locks: ProcessLocks) -> None:
        with_files = locks.with_files()
        for each in with_files - self._run(self._database.reader, False, liveness.known_processes):
            locks.remove(each)

    @property
    def detects_deaths(self) -> bool:
        return self._locks is not None

    async def dead_processes(self) -> Sequence[int]:
        return await self._read(self._find_dead)

    def _find_dead(self, connection: Connection) -> Sequence[int]:
        if self._locks is None:
            return ()
        return list(filter(self._locks.has_died, liveness.known_processes(connection)))

    async def claims_of(self, process: int) -> list[tuple[SessionKey, Claim]]:
        return await self._read(liveness.claims_of, process)

    async def claims_of_silent(self, now: float) -> list[tuple[SessionKey, Claim]]:
        # Nearly always nobody is silent, and a read waits for no paused process's locks.
        if await self._read(liveness.has_leftovers, now):
            await self._write(liveness.forget_silent, now)
            if self._locks:
                await anyio.to_thread.run_sync(
                    self._remove_stale_locks, self._locks, limiter=self._heartbeat_limiter
                )
        return await self._read(liveness.claims_of_forgotten)

    async def unclaimed(
        self,
        queue: str,
        owner: tuple[str, ...] = (),
        after: SessionKey | None = None,
        after_tenant: str | None = None,
        limit: int = 100,
    ) -> list[Unclaimed]:
        low, high = path_range(owner, after, after_tenant)
        return await self._read(reads.unclaimed_in_range, queue, low, high, limit)

    async def overdue(self, now: int, limit: int) -> list[Unclaimed]:
        return await self._read(reads.overdue, now, limit)

    async def due_reminders(self, queue: str, now: int, limit: int) -> list[tuple[int, SessionKey]]:
        return await self._read(reminders.due, queue, now, limit)

    @property
    def wakes_waiters(self) -> bool:
        return self._database.wakes_waiters

    async def wait_for_notice(self, process: int) -> None:
        await self._database.wait_for_notice(process)

    async def take_notices(self, process: int) -> set[SessionKey]:
        found = await self._read(liveness.notices_for, process)
        if found:
            await self._write(liveness.clear_notices, list(found))
        return {to_key(path) for path in found.values()}

    async def watch(self, process: int, add: Sequence[str], remove: Sequence[str]) -> None:
        await self._write(watches.watch, process, add, remove)

    @property
    def commits_overlap(self) -> bool:
        return self._database.concurrent_writers

    async def take_news(self, process: int) -> list[News] | None:
        if found := await self._read(watches.news_for, process):
            await self._write(watches.clear_news, list(found))
        return None if found is None else list(found.values())

    async def retire(self, process: int) -> None:
        await self._write(liveness.retire, process)
        if self._locks:
            await anyio.to_thread.run_sync(
                self._locks.remove, process, limiter=self._heartbeat_limiter
            )

    async def take_lease(self, name: str, process: int, tick: float | None = None) -> bool:
        return await self._write(liveness.take_lease, name, process, tick)

    async def release_lease(self, name: str, process: int) -> None:
        await self._write(liveness.release_lease, name, process)

    async def last_tick(self, name: str) -> float | None:
        return await self._read(liveness.last_tick, name)

    async def aclose(self) -> None:
        self._closed = True
        await anyio.to_thread.run_sync(self._dispose, limiter=self._write_limiter)

    def _dispose(self) -> None:
        # Callers' reads may still be on their threads, each with a connection.
        for _ in range(READERS):
            self._reading.acquire()
        self._reading.release(READERS)
        self._database.dispose()
