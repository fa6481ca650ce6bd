"""This process's leases: the jobs that it alone may run."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from runtime.errors import StorageError
from runtime.storage.base import Storage

logger = logging.getLogger("runtime")

_RETRY = 1.0
_RELEASE_TIMEOUT = 5.0


@dataclass(slots=True)
class Lease:
    # Recorded as the last tick, before anyone else can have the lease.
    done_through: float | None = None


class Leases:
    """A lease lasts as long as its process's heartbeat, so each release must get through."""

    def __init__(self, storage: Storage, process: int, tasks: TaskGroup) -> None:
        self._storage = storage
        self._process = process
        self._tasks = tasks
        # Storage tells processes apart, but not two jobs in one.
        self._held: set[str] = set()
        self._owed: dict[str, Lease] = {}
        self._repaying = anyio.Lock()
        self._retrying = False

    async def last_tick(self, name: str) -> float | None:
        return await self._storage.last_tick(name)

    @asynccontextmanager
    async def hold(self, name: str, tick: float | None = None) -> AsyncIterator[Lease | None]:
        """Give None if the lease is held, or if `tick` is not past the last. It is recorded."""
        await self._repay(name)
        if name in self._held:
            yield None
            return
        self._held.add(name)
        try:
            try:
                taken = await self._storage.take_lease(name, self._process, tick)
            except BaseException:
                self._owe(name, Lease())  # It may have been taken all the same.
                raise
            lease = Lease() if taken else None
            try:
                yield lease
            finally:
                if lease is not None:
                    await self._give_back(name, lease)
        finally:
            self._held.remove(name)

    async def _give_back(self, name: str, lease: Lease) -> None:
        released = False
        try:
            with anyio.move_on_after(_RELEASE_TIMEOUT, shield=True):
                await self._release(name, lease)
                released = True
        except StorageError as error:
            logger.warning("The lease %r will be released when storage answers: %s", name, error)
        finally:
            if not released:
                self._owe(name, lease)

    async def _release(self, name: str, lease: Lease) -> None:
        if lease.done_through is not None:
            await self._storage.take_lease(name, self._process, lease.done_through)
        await self._storage.release_lease(name, self._process)

    def _owe(self, name: str, lease: Lease) -> None:
        self._owed[name] = lease
        if not self._retrying:
            self._retrying = True
            self._tasks.start_soon(self._retry)

    async def _repay(self, name: str) -> None:
        while name in self._owed:
            # One at a time, or a slow release could undo the take that follows a quick one.
            async with self._repaying:
                if name in self._owed:
                    await self._release(name, self._owed[name])
                    del self._owed[name]

    async def _retry(self) -> None:
        while self._owed:
            await anyio.sleep(_RETRY)
            with suppress(StorageError):
                for name in list(self._owed):
                    await self._repay(name)
        self._retrying = False


@asynccontextmanager
async def open_leases(storage: Storage, process: int) -> AsyncIterator[Leases]:
    async with anyio.create_task_group() as tasks:
        yield Leases(storage, process, tasks)
        tasks.cancel_scope.cancel()  # What is still owed lapses with the process.
