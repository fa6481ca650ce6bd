"""Count this process's model calls, and get each count into the charges exactly once.

A count passes through these stages:

    open ──▶ sealed ──▶ stored ──▶ settled

It is added up with others in the *open* batch. The process's next commit, whichever session that is
for, *seals* the batch under a number and carries it. So a call costs no request of its own, and a
turn's count is *stored* with its reply. On SQL a stored batch is in the charges only once some
process has *settled* it: see `storage/sql/charges.py`.

Invariants:

- A sealed batch never changes, and rides in every commit until one is known to have landed. Storage
  adds a number once, so an uncertain commit neither loses nor doubles it.
- Batches are stored in order, and the next is not sent before that is known.
- A count does not depend on the write that it rides with, which may be fenced or refused.
- If no commit comes soon, the meter makes an empty one. It also stores what is left at close.
"""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache
from math import inf

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, StorageError
from runtime.storage.base import LockedError, Storage, Write
from runtime.storage.group_commit import GroupCommit
from runtime.storage.ledger import Ledger
from runtime.storage.writes import Inspect
from runtime.values.charges import NO_USER, ChargeKey, Count, CountBatch, Figures, Payer
from runtime.values.keys import MAX_PART_LENGTH, SessionKey
from runtime.values.records import now

logger = logging.getLogger("runtime")

# How long a count waits for a commit to ride in, and a stored one to be settled.
FLUSH_DELAY = 0.5
SETTLE_DELAY = 10.0
_COUNTS_PER_BATCH = 500
# Past this many, as in a long outage, counts name no user, so that they add up in little room.
_MAX_SEALED = 200
_TRIES = 3
_DAY = 86_400 * 10**6


@dataclass(frozen=True, slots=True)
class AddCounts(Write[None]):
    """Store a batch in the same transaction as the session `key`, which it does not change."""

    batch: CountBatch

    def apply(self, ledger: Ledger) -> None:
        ledger.counts = self.batch

    apply_to_damaged = apply


def today() -> date:
    return _date_of(now() // _DAY)


@lru_cache(maxsize=2)
def _date_of(days: int) -> date:
    return date(1970, 1, 1) + timedelta(days)


@lru_cache(maxsize=1024)
def _labels(days: int, model: str) -> tuple[str, str]:
    """The day and the model as they are stored. Nothing else limits the name of a model."""
    name = "".join(c if c.isprintable() else "\ufffd" for c in str(model)[:MAX_PART_LENGTH])
    return _date_of(days).isoformat(), name


class Meter:
    """`may_name_users` is false while a process is alive that could not erase their names."""

    def __init__(
        self, storage: Storage, commits: GroupCommit, may_name_users: Callable[[], bool]
    ) -> None:
        self._storage = storage
        self._commits = commits
        self._may_name_users = may_name_users
        self._open: dict[ChargeKey, Count] = {}
        self._sealed: deque[CountBatch] = deque()
        # The numbers of the open batch, and of the last that is known to be stored, and settled.
        self._number = 1
        self._stored = 0
        self.settled = 0
        self._settling = 0
        self._settle_ended = Wakeup()
        self._settled_at = -inf
        self._counted = Wakeup()
        self._scope = anyio.CancelScope()
        self._subscribers: list[Callable[[Payer, int, Figures], None]] = []
        commits.carry(self)

    def subscribe(self, subscriber: Callable[[Payer, int, Figures], None]) -> None:
        """It is told of each count, with the number of the batch that has it."""
        self._subscribers.append(subscriber)

    def count(self, payer: Payer, model: str, figures: Figures) -> None:
        tenant, user, purpose, since = payer
        for subscriber in self._subscribers:
            subscriber(payer, self._number, figures)
        if len(self._sealed) >= _MAX_SEALED or not self._may_name_users():
            user = NO_USER
        key = ChargeKey(tenant, user, *_labels(now() // _DAY, model), purpose)
        if (earlier := self._open.get(key)) is not None:
            since, figures = min(since, earlier.since), figures.plus(earlier.figures)
        self._open[key] = Count(key, since, figures)
        if len(self._open) >= _COUNTS_PER_BATCH and len(self._sealed) < _MAX_SEALED:
            self._seal()
        self._counted.notify()

    def _seal(self) -> None:
        self._sealed.append(CountBatch(self._commits.process, self._number, [*self._open.values()]))
        self._open.clear()
        self._number += 1

    @property
    def _newest(self) -> int:
        """The number of the last batch that has a count."""
        return self._number - (not self._open)

    # What `GroupCommit` calls.

    def next_write(self, key: SessionKey) -> AddCounts | None:
        if self._open and not self._sealed:
            self._seal()
        return AddCounts(key, self._sealed[0]) if self._sealed else None

    def was_stored(self, write: Write[None]) -> None:
        assert isinstance(write, AddCounts)
        # Commits in two lanes may have carried it.
        if self._sealed and self._sealed[0] is write.batch:
            self._stored = self._sealed.popleft().number

    def _idle_key(self) -> SessionKey:
        """For a commit that has only counts. A made-up tenant would look like a competitor."""
        count = self._sealed[0].counts[0] if self._sealed else next(iter(self._open.values()))
        return SessionKey(count.key.tenant, "(meter)", "default", "(meter)")

    # Storing and settling.

    async def flush(self) -> None:
        """Store all that has been counted so far."""
        await self._store_through(self._newest)

    async def _store_through(self, number: int) -> None:
        failures = 0
        while self._stored < number:
            try:
                await self._commits.submit(Inspect(self._idle_key())).wait()
            except StorageError:
                if (failures := failures + 1) == _TRIES:
                    raise

    async def settle(self) -> None:
        """Bring into the charges all that we have counted, and all that others have stored."""
        await self.flush()
        await self._settle(wait=True)

    async def settle_own(self) -> None:
        """Settle all that we have counted so far. Callers who come together share the work."""
        goal = self._newest
        await self._store_through(goal)
        while self.settled < goal:
            await (self._settle_ended.wait() if self._settling else self._settle(wait=True))

    async def settle_if_older(self, seconds: float) -> None:
        """Settle what is stored, unless we began to that lately or someone is doing it now."""
        if not self._settling and anyio.current_time() - self._settled_at >= seconds:
            with suppress(LockedError):
                await self._settle(wait=False)

    async def _settle(self, *, wait: bool) -> None:
        stored, self._settled_at = self._stored, anyio.current_time()
        self._settling += 1
        try:
            await self._storage.settle_charges(now(), wait)
            self.settled = max(self.settled, stored)
        finally:
            self._settling -= 1
            self._settle_ended.notify()

    async def erase(self, owner: tuple[str, ...]) -> None:
        """Take a user's name out of the charges, or delete a tenant's charges."""
        at = now()
        await self.flush()
        while await self._storage.erase_charges(owner, at):
            pass
        await self.settle()  # A batch that is stored and not settled has the name too.

    async def run(self) -> None:
        """Store and settle what nothing else does, until `stop`."""
        with self._scope:
            await self._keep_up()

    def stop(self) -> None:
        self._scope.cancel()

    async def _keep_up(self) -> None:
        due = inf
        while True:
            if self.settled == self._newest:
                due = inf
                await self._counted.wait()
            due = min(due, anyio.current_time() + SETTLE_DELAY)
            newest = self._newest
            await anyio.sleep(FLUSH_DELAY)
            try:
                await self._store_through(newest)
                if anyio.current_time() >= due:
                    due = inf
                    await self.settle_if_older(0)
            except ClosedError:
                return
            except StorageError as error:
                logger.debug("Charges will be stored later: %s", error)  # Beats report an outage.

    async def store_the_rest(self) -> None:
        """Call it at close, once the process's commits have stopped."""
        failures = 0
        while self._stored < self._newest:
            write = self.next_write(self._idle_key())
            assert write is not None
            try:
                await self._storage.commit(self._commits.process, [write])
                self.was_stored(write)
            except StorageError as error:
                if (failures := failures + 1) == _TRIES:
                    logger.warning("The last model calls may be missing from charges: %s", error)
                    return
        if self.settled < self._stored:
            with suppress(StorageError):  # Whoever reads the charges settles them first.
                await self._settle(wait=False)
