"""Leases, by which one process at a time runs a job or a named schedule's tick.

A lease has no timeout of its own. It lasts until its process releases it or stops sending
heartbeats, so a release that is lost would block the job for as long as this process lives. A
release that fails is therefore kept as *pending*, and retried until storage accepts it. So is the
release of a lease whose taking failed, since storage may have granted it and lost only the answer.

A pending release is finished before the same name is taken again. Otherwise it could arrive late,
and release the new lease.

Taking and releasing are writes outside the group commit, and on SQLite they use its one writer. So
only a few go to storage at once, and the rest wait here in fair order.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from runtime.errors import StorageError
from runtime.scheduler.semaphore import FairSemaphore
from runtime.storage.base import Storage
from runtime.values.limits import Limits

logger = logging.getLogger("runtime")

_RETRY_DELAY = 1.0
_RELEASE_TIMEOUT = 5.0
_WRITES_AT_ONCE = 2


@dataclass(slots=True)
class Lease:
    # If the holder sets this, it is stored as the last tick before the lease is released.
    done_through: float | None = None
    tenant: str = ""


class Leases:
    """The leases of one process."""

    def __init__(self, storage: Storage, process: int, tasks: TaskGroup) -> None:
        self._storage = storage
        self._process = process
        self._tasks = tasks
        # Storage tells processes apart, but not two jobs in one.
        self._held: set[str] = set()
        self._pending_releases: dict[str, Lease] = {}
        self._release_lock = anyio.Lock()
        self._retrying = False
        self._writes = FairSemaphore(_WRITES_AT_ONCE, Limits())

    async def last_tick(self, name: str) -> float | None:
        return await self._storage.last_tick(name)

    @asynccontextmanager
    async def hold(
        self, name: str, tick: float | None = None, *, tenant: str = ""
    ) -> AsyncIterator[Lease | None]:
        """Hold the lease for an `async with`, and store `tick` as the last tick if it is given.

        Yield None if someone else holds it, or if `tick` is not later than the stored one.
        """
        await self._finish_pending_release(name)
        if name in self._held:
            yield None
            return
        self._held.add(name)
        try:
            async with self._writes.hold(tenant, ""):
                try:
                    taken = await self._storage.take_lease(name, self._process, tick)
                except BaseException:
                    # It may have been taken all the same.
                    self._release_later(name, Lease(tenant=tenant))
                    raise
            lease = Lease(tenant=tenant) if taken else None
            try:
                yield lease
            finally:
                if lease is not None:
                    await self._release_or_defer(name, lease)
        finally:
            self._held.remove(name)

    async def _release_or_defer(self, name: str, lease: Lease) -> None:
        released = False
        try:
            with anyio.move_on_after(_RELEASE_TIMEOUT, shield=True):
                await self._release(name, lease)
                released = True
        except StorageError as error:
            logger.warning("The lease %r will be released when storage answers: %s", name, error)
        finally:
            if not released:
                self._release_later(name, lease)

    async def _release(self, name: str, lease: Lease) -> None:
        # As a user apart, a release does not wait behind all of its tenant's takes.
        async with self._writes.hold(lease.tenant, "release"):
            if lease.done_through is not None:
                await self._storage.take_lease(name, self._process, lease.done_through)
            await self._storage.release_lease(name, self._process)

    def _release_later(self, name: str, lease: Lease) -> None:
        self._pending_releases[name] = lease
        if not self._retrying:
            self._retrying = True
            self._tasks.start_soon(self._retry_pending_releases)

    async def _finish_pending_release(self, name: str) -> None:
        while name in self._pending_releases:
            # If two tasks sent this release, the slower could undo a take that follows the faster.
            async with self._release_lock:
                if name in self._pending_releases:
                    await self._release(name, self._pending_releases[name])
                    del self._pending_releases[name]

    async def _retry_pending_releases(self) -> None:
        while self._pending_releases:
            await anyio.sleep(_RETRY_DELAY)
            with suppress(StorageError):
                for name in list(self._pending_releases):
                    await self._finish_pending_release(name)
        self._retrying = False


@asynccontextmanager
async def open_leases(storage: Storage, process: int) -> AsyncIterator[Leases]:
    async with anyio.create_task_group() as tasks:
        yield Leases(storage, process, tasks)
        tasks.cancel_scope.cancel()  # Pending releases do not matter once the process has retired.
