"""Share one transaction, and one sync to disk, among the writes that are waiting.

A write is queued, then in the batch that is being committed, then settled. One task commits one
batch at a time, and a batch is whatever queued during the last one. So there is no fixed delay: a
lone write goes at once, and batches grow with the load.

Invariants:

- Writes are committed and settled in the order in which they were submitted.
- A submitted write goes ahead whether or not anyone waits for it.
- Subscribers hear of each outcome in that order, and before its submitter does. They must not
  await or raise. They may submit.
- Every receipt is settled, even if the runtime is torn down.

Races:

- A transaction that fails may have landed all the same, or may land later. Its writes get a
  `StorageError` and subscribers hear no outcome. They hear of the failure, and must look again.
- A transaction that surely failed, perhaps for its content, is split in halves and tried again,
  so that one bad write fails nobody else.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, StorageError
from runtime.storage.base import RolledBackError, Storage, Write, WriteOutcome

T = TypeVar("T")

# Bounds a statement's parameters, and how long other processes wait for the locks.
MAX_BATCH = 500


@dataclass(frozen=True, slots=True)
class StorageStatistics:
    """Writes that wait now, and the totals of writes, transactions and failed writes."""

    waiting: int
    writes: int
    commits: int
    failures: int


class Receipt(Generic[T]):
    """A submitted write. It goes ahead whether or not anyone waits for it."""

    __slots__ = ("_done", "outcome", "write")
    outcome: WriteOutcome

    def __init__(self, write: Write[T]) -> None:
        self.write = write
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


class GroupCommit:
    """All of one process's writes. `process` is its id in the database."""

    def __init__(self, storage: Storage, process: int) -> None:
        self.process = process
        self._storage = storage
        self._subscribers: list[Callable[[Write[Any], WriteOutcome], None]] = []
        self._failure_subscribers: list[Callable[[], None]] = []
        self._queue: deque[Receipt[Any]] = deque()
        self._wakeup = Wakeup()
        self._last: anyio.Event | None = None
        self.is_closed = False
        self._writes = self._commits = self._failures = 0

    def subscribe(self, subscriber: Callable[[Write[Any], WriteOutcome], None]) -> None:
        self._subscribers.append(subscriber)

    def subscribe_to_failures(self, subscriber: Callable[[], None]) -> None:
        self._failure_subscribers.append(subscriber)

    def submit(self, write: Write[T]) -> Receipt[T]:
        if self.is_closed:
            raise ClosedError
        receipt = Receipt(write)
        self._queue.append(receipt)
        self._last = receipt._done
        self._wakeup.notify()
        return receipt

    async def flush(self) -> None:
        """Wait until all that has been submitted is settled."""
        if self._last is not None:
            await self._last.wait()

    def close(self) -> None:
        """Make `run` return once all that was submitted has been written."""
        self.is_closed = True
        self._wakeup.notify()

    def statistics(self) -> StorageStatistics:
        return StorageStatistics(len(self._queue), self._writes, self._commits, self._failures)

    async def run(self) -> None:
        queue = self._queue
        batch: list[Receipt[Any]] = []
        try:
            while queue or not self.is_closed:
                if queue:
                    batch = [queue.popleft() for _ in range(min(len(queue), MAX_BATCH))]
                    await self._commit(batch)
                    batch.clear()
                else:
                    await self._wakeup.wait()
        finally:
            # If the runtime is torn down, nobody may be left waiting.
            self.is_closed = True
            for receipt in (*batch, *queue):
                receipt.settle(WriteOutcome(None, ClosedError(), None, ()))

    async def _commit(self, batch: list[Receipt[Any]]) -> None:
        try:
            outcomes = await self._storage.commit(self.process, [each.write for each in batch])
        except StorageError as error:
            await self._recover(batch, error)
            return
        self._commits += 1
        self._writes += len(batch)
        for receipt, outcome in zip(batch, outcomes, strict=True):
            for subscriber in self._subscribers:
                subscriber(receipt.write, outcome)
            receipt.settle(outcome)

    async def _recover(self, batch: list[Receipt[Any]], error: StorageError) -> None:
        if isinstance(error, RolledBackError) and len(batch) > 1:
            await self._commit(batch[: len(batch) // 2])
            await self._commit(batch[len(batch) // 2 :])
            return
        self._failures += len(batch)
        for subscriber in self._failure_subscribers:
            subscriber()
        for receipt in batch:
            # One error each, since every `raise` adds to an error's traceback.
            own = StorageError(*error.args)
            own.__cause__ = error.__cause__
            receipt.settle(WriteOutcome(None, own, None, ()))
