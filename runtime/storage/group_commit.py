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
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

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


@dataclass(frozen=True, slots=True)
class StorageStatistics:
    """Writes that wait now, and the totals of writes, transactions and failed writes."""

    waiting: int
    writes: int
    commits: int
    failures: int


class Receipt(Generic[T]):
    """A submitted write. It goes ahead whether or not anyone waits for it."""

    __slots__ = ("_done", "is_taken", "key", "lane", "outcome", "size", "write")
    outcome: WriteOutcome

    def __init__(self, write: Write[T]) -> None:
        self.write = write
        self.key, self.size, self.lane = write.key, write.stored_bytes, write.lane
        self.is_taken = False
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
        self._queue: WriteQueue[Receipt[Any]] = WriteQueue()
        self._wakeups = {lane: Wakeup() for lane in Lane}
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
        while queue or not self.is_closed:
            if batch := queue.take(lane):
                try:
                    await self._commit(batch)
                except BaseException:
                    self.is_closed = True
                    _abandon(batch)
                    raise
                self._wake(*queue.finish(lane, batch))
                batch.clear()
            else:
                await self._wakeups[lane].wait()
        self._wake(*Lane)  # The other tasks may be waiting for the queue to empty.

    async def _commit(self, batch: list[Receipt[Any]]) -> None:
        try:
            outcomes = await self._storage.commit(self.process, [each.write for each in batch])
        except RolledBackError as error:
            if len(batch) == 1:
                self._fail(batch, RolledBackError(f"{error} The write was to {batch[0].key!r}."))
            else:
                await self._commit(batch[: len(batch) // 2])
                await self._commit(batch[len(batch) // 2 :])
        except StorageError as error:
            self._fail(batch, error)
        else:
            self._commits += 1
            self._writes += len(batch)
            for receipt, outcome in zip(batch, outcomes, strict=True):
                self._publish(receipt, outcome)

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
            subscriber()
        for receipt in batch:
            # One error each, since every `raise` adds to an error's traceback.
            own = type(error)(*error.args)
            own.__cause__ = error.__cause__
            receipt.settle(WriteOutcome(None, own, None, ()))


def _abandon(receipts: Iterable[Receipt[Any]]) -> None:
    for receipt in receipts:
        receipt.settle(WriteOutcome(None, ClosedError(), None, ()))
