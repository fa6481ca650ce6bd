"""Share one transaction, and one sync to disk, among the writes that are waiting.

A write is queued, then in a batch that is being committed, then settled. A batch is made of what
queued during the last one, as `write_queue.py` decides. So there is no fixed delay: a lone write
goes at once, and batches grow with the load, up to a bound in bytes.

Invariants:

- A session's writes are committed and settled in the order in which they were submitted. Those of
  different sessions can overtake each other.
- A submitted write goes ahead whether or not anyone waits for it.
- Subscribers hear of a session's outcomes in that order, and before the submitter does. They must
  not await. They may submit. One that raises fails the write that it was told of, and nothing else.
- Every receipt is settled, even if the runtime is torn down.

Races:

- A transaction that fails may have landed all the same, or may land later. Its writes get a
  `StorageError` and subscribers hear no outcome. They hear of the failure, and must look again.
- A transaction that surely failed, perhaps for its content, is split in halves and tried again,
  so that one bad write fails nobody else.
- Another process can hold a session for long, as with a bulk write. Storage then leaves out that
  session's writes, and on SQL the whole batch. What it left out is split by session and tried
  again. The writes of a session that is left out by itself go back to the queue.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, Protocol, TypeVar, cast

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, StorageError
from runtime.storage.base import (
    LANE_WIDTHS,
    Lane,
    RolledBackError,
    Storage,
    UnexpectedStorageError,
    Write,
    WriteOutcome,
)
from runtime.storage.write_queue import WriteQueue
from runtime.values.keys import SessionKey

logger = logging.getLogger("runtime")

T = TypeVar("T")

# A write fails once it has been left out for this long.
MAX_HELD_SECONDS = 60.0
_HELD_PAUSE = 0.02
# Each try can wait a little for a lock. After this many, the rest of a batch goes back unsplit.
_MAX_SPLITS = 10


@dataclass(frozen=True, slots=True)
class StorageStatistics:
    """Writes that wait now, and the totals of writes, transactions and failed writes."""

    waiting: int
    writes: int
    commits: int
    failures: int


class Receipt(Generic[T]):
    """A submitted write. It goes ahead whether or not anyone waits for it."""

    __slots__ = ("_done", "held_since", "is_taken", "key", "lane", "outcome", "size", "write")
    outcome: WriteOutcome

    def __init__(self, write: Write[T]) -> None:
        self.write = write
        self.key, self.size, self.lane = write.key, write.stored_bytes, write.lane
        self.is_taken = False
        self.held_since = inf
        self._done = anyio.Event()

    @property
    def is_settled(self) -> bool:
        return self._done.is_set()

    def settle(self, outcome: WriteOutcome) -> None:
        if not self._done.is_set():
            self.outcome = outcome
            self._done.set()

    async def settled(self) -> WriteOutcome:
        await self._done.wait()
        return self.outcome

    def result(self) -> T:
        """Return what the settled write returned, or raise its error."""
        if self.outcome.error is not None:
            raise self.outcome.error
        return cast(T, self.outcome.result)

    async def wait(self) -> T:
        await self._done.wait()
        return self.result()


class Rider(Protocol):
    """Has writes that join ordinary commits, and that nobody waits for or is told of."""

    def next_write(self, key: SessionKey) -> Write[None] | None:
        """Return a write to `key`, which the commit has anyway. It must be safe to repeat."""

    def was_stored(self, write: Write[None]) -> None: ...


class GroupCommit:
    """All of one process's writes. `process` is its id in the database."""

    def __init__(self, storage: Storage, process: int) -> None:
        self.process = process
        self._storage = storage
        self._subscribers: list[Callable[[Write[Any], WriteOutcome], None]] = []
        self._failure_subscribers: list[Callable[[SessionKey], None]] = []
        self._queue: WriteQueue[Receipt[Any]] = WriteQueue()
        self._wakeups = {lane: Wakeup() for lane in Lane}
        self._rider: Rider | None = None
        self.is_closed = False
        self._writes = self._commits = self._failures = 0

    def subscribe(self, subscriber: Callable[[Write[Any], WriteOutcome], None]) -> None:
        self._subscribers.append(subscriber)

    def subscribe_to_failures(self, subscriber: Callable[[SessionKey], None]) -> None:
        self._failure_subscribers.append(subscriber)

    def carry(self, rider: Rider) -> None:
        self._rider = rider

    def submit(self, write: Write[T]) -> Receipt[T]:
        if self.is_closed:
            raise ClosedError
        receipt = Receipt(write)
        self._queue.add(receipt)
        self._wakeups[receipt.lane].notify()
        return receipt

    def _wake(self, *lanes: Lane) -> None:
        for lane in lanes:
            self._wakeups[lane].notify()

    def will_read(self, key: SessionKey) -> bool:
        """Whether a commit that has not begun yet will show the session to subscribers."""
        last = self._queue.last_of(key)
        return last is not None and not last.is_taken

    async def flush(self, owner: tuple[str, ...] = ()) -> None:
        """Wait for the writes submitted so far whose keys begin with the parts in `owner`."""
        for receipt in self._queue.last_of_each():
            key = receipt.key
            if (key.tenant, key.user, key.source)[: len(owner)] == owner:
                await receipt.settled()

    def close(self) -> None:
        """Make `run` return once all that was submitted has been written."""
        self.is_closed = True
        self._wake(*Lane)

    def statistics(self) -> StorageStatistics:
        return StorageStatistics(len(self._queue), self._writes, self._commits, self._failures)

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for lane, width in LANE_WIDTHS.items():
                    for _ in range(width):
                        tasks.start_soon(self._run_lane, lane)
        finally:
            # If the runtime is torn down, nobody may be left waiting.
            self.is_closed = True
            _abandon(self._queue)

    async def _run_lane(self, lane: Lane) -> None:
        queue = self._queue
        while not (queue.is_idle and self.is_closed):
            if batch := queue.take(lane):
                try:
                    held = await self._commit_around_held(batch)
                    if held and lane is not Lane.ORDINARY:
                        await anyio.sleep(_HELD_PAUSE)
                except BaseException:
                    self.is_closed = True
                    _abandon(batch)
                    raise
                if held:
                    batch = [each for each in batch if each.is_settled]
                self._wake(*queue.finish(lane, batch))
                if held:
                    self._wake(queue.put_back(lane, held))
                batch.clear()
            else:
                await self._wakeups[lane].wait()
        self._wake(*Lane)  # The other tasks may be waiting for the queue to empty.

    async def _commit_around_held(self, batch: list[Receipt[Any]]) -> list[Receipt[Any]]:
        """Return the writes that must be tried again later. The others are settled."""
        held: list[Receipt[Any]] = []
        parts, splits = [batch], 0
        while parts:
            if not (left := await self._commit(parts.pop())):
                continue
            keys = list(dict.fromkeys(each.key for each in left))
            if len(keys) == 1:
                held += self._fail_if_overdue(left)
            elif splits == _MAX_SPLITS:
                held += left
            else:
                splits += 1
                first = set(keys[: len(keys) // 2])
                parts.append([each for each in left if each.key not in first])
                parts.append([each for each in left if each.key in first])
        return held

    def _fail_if_overdue(self, held: list[Receipt[Any]]) -> list[Receipt[Any]]:
        """`held` are of one session. Return those that may go on waiting."""
        first, now = held[0], anyio.current_time()
        first.held_since = min(first.held_since, now)
        if now - first.held_since < MAX_HELD_SECONDS:
            return held
        reason = f"Other writers have held {first.key!r} for {MAX_HELD_SECONDS:.0f} s. Try again."
        self._fail(held, StorageError(reason))
        return []

    async def _commit(self, batch: list[Receipt[Any]]) -> list[Receipt[Any]]:
        """Return the writes that storage left out."""
        try:
            outcomes = await self._try_commit([each.write for each in batch])
        except RolledBackError as error:
            if len(batch) == 1:
                self._fail(batch, RolledBackError(f"{error} The write was to {batch[0].key!r}."))
            else:
                left = await self._commit(batch[: len(batch) // 2])
                # No write may overtake one of its session that was left out.
                keys, rest = {each.key for each in left}, batch[len(batch) // 2 :]
                left += [each for each in rest if each.key in keys]
                rest = [each for each in rest if each.key not in keys]
                return left + (await self._commit(rest) if rest else [])
        except StorageError as error:
            self._fail(batch, error)
        else:
            left = []
            for receipt, outcome in zip(batch, outcomes, strict=True):
                if outcome is None:
                    left.append(receipt)
                else:
                    self._publish(receipt, outcome)
            self._commits += len(left) < len(batch)
            self._writes += len(batch) - len(left)
            return left
        return []

    async def _try_commit(self, writes: list[Write[Any]]) -> Sequence[WriteOutcome | None]:
        rider = self._rider if writes[0].lane is Lane.ORDINARY else None
        if rider is None or (extra := rider.next_write(writes[0].key)) is None:
            return await self._storage.try_commit(self.process, writes)
        *outcomes, last = await self._storage.try_commit(self.process, [*writes, extra])
        if last is not None:
            rider.was_stored(extra)
        return outcomes

    def _publish(self, receipt: Receipt[Any], outcome: WriteOutcome) -> None:
        failure = None
        for subscriber in self._subscribers:
            try:
                subscriber(receipt.write, outcome)
            except Exception as error:
                logger.exception("A commit to %r could not be followed up", receipt.key)
                failure = UnexpectedStorageError(
                    f"A commit to {receipt.key!r} met an error: {error!r}."
                )
        if failure is None:
            receipt.settle(outcome)
        else:
            self._fail([receipt], failure)

    def _fail(self, batch: list[Receipt[Any]], error: StorageError) -> None:
        self._failures += len(batch)
        for subscriber in self._failure_subscribers:
            for key in dict.fromkeys(each.key for each in batch):
                subscriber(key)
        for receipt in batch:
            # One error each, since every `raise` adds to an error's traceback.
            own = type(error)(*error.args)
            own.__cause__ = error.__cause__
            receipt.settle(WriteOutcome(None, own, None, ()))


def _abandon(receipts: Iterable[Receipt[Any]]) -> None:
    for receipt in receipts:
        receipt.settle(WriteOutcome(None, ClosedError(), None, ()))
