"""Share one transaction, and one sync to disk, among the writes that are waiting."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import anyio

from runtime.errors import ClosedError, StorageError
from runtime.storage.base import RolledBackError, Storage, Write, WriteOutcome

T = TypeVar("T")

# Bounds a statement's parameters, and how long other processes wait for the locks.
MAX_BATCH = 500


@dataclass(frozen=True, slots=True)
class StorageStatistics:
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

    async def wait(self) -> T:
        await self._done.wait()
        if self.outcome.error is not None:
            raise self.outcome.error
        return cast(T, self.outcome.result)


class GroupCommit:
    """Commits writes in the order submitted. A batch is whatever queued during the last one.

    `on_commit` hears each outcome in that order, before its submitter does.
    """

    def __init__(
        self,
        storage: Storage,
        process: int,
        on_commit: Callable[[Write[Any], WriteOutcome], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._storage = storage
        self._process = process
        self._on_commit = on_commit
        self._on_failure = on_failure
        self._queue: deque[Receipt[Any]] = deque()
        self._wake = anyio.Event()
        self._last: anyio.Event | None = None
        self._closed = False
        self._writes = self._commits = self._failures = 0

    def submit(self, write: Write[T]) -> Receipt[T]:
        if self._closed:
            raise ClosedError
        receipt = Receipt(write)
        self._queue.append(receipt)
        self._last = receipt._done
        self._wake.set()
        return receipt

    async def flush(self) -> None:
        """Wait until all that has been submitted is settled."""
        if self._last is not None:
            await self._last.wait()

    def close(self) -> None:
        """Make `run` return once all that was submitted has been written."""
        self._closed = True
        self._wake.set()

    def statistics(self) -> StorageStatistics:
        return StorageStatistics(len(self._queue), self._writes, self._commits, self._failures)

    async def run(self) -> None:
        queue = self._queue
        batch: list[Receipt[Any]] = []
        try:
            while queue or not self._closed:
                if queue:
                    batch = [queue.popleft() for _ in range(min(len(queue), MAX_BATCH))]
                    await self._commit(batch)
                    batch.clear()
                else:
                    self._wake = anyio.Event()
                    await self._wake.wait()
        finally:
            # If the runtime is torn down, nobody may be left waiting.
            self._closed = True
            for receipt in (*batch, *queue):
                receipt.settle(WriteOutcome(None, ClosedError(), None, ()))

    async def _commit(self, batch: list[Receipt[Any]]) -> None:
        try:
            outcomes = await self._storage.commit(self._process, [each.write for each in batch])
        except StorageError as error:
            await self._recover(batch, error)
            return
        self._commits += 1
        self._writes += len(batch)
        for receipt, outcome in zip(batch, outcomes, strict=True):
            self._on_commit(receipt.write, outcome)
            receipt.settle(outcome)

    async def _recover(self, batch: list[Receipt[Any]], error: StorageError) -> None:
        if isinstance(error, RolledBackError) and len(batch) > 1:
            # Halve the batch until the bad write is alone, so that it fails nobody else.
            await self._commit(batch[: len(batch) // 2])
            await self._commit(batch[len(batch) // 2 :])
            return
        self._failures += len(batch)
        self._on_failure()
        for receipt in batch:
            # One error each, since every `raise` adds to an error's traceback.
            own = StorageError(*error.args)
            own.__cause__ = error.__cause__
            receipt.settle(WriteOutcome(None, own, None, ()))
