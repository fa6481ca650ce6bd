"""The threads on which indexes are built and searched, and the places for large builds.

A tenant takes its own limit before it queues for the shared one. So it has at most two places in
that queue, and tenants are served in rotation however much work each has.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio

T = TypeVar("T")

THREADS = 8
THREADS_OF_TENANT = 2
# An index cannot be evicted while it is being built, so this bounds the memory of builds.
BUILDS = 8
BUILDS_OF_TENANT = 2


class TenantShare:
    """What one tenant may use. However large its scopes, it leaves most of each resource free."""

    def __init__(self, threads: anyio.CapacityLimiter, builds: anyio.Semaphore) -> None:
        self._threads = threads
        self._builds = builds
        self._own_threads = anyio.Semaphore(THREADS_OF_TENANT)
        self._own_builds = anyio.Semaphore(BUILDS_OF_TENANT)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._own_threads:
            return await anyio.to_thread.run_sync(work, limiter=self._threads)

    @asynccontextmanager
    async def large_build(self) -> AsyncIterator[None]:
        async with self._own_builds, self._builds:
            yield


class Shares:
    """A tenant's share is kept only for as long as one of its indexes refers to it."""

    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(THREADS)
        self._builds = anyio.Semaphore(BUILDS)
        self._tenants: WeakValueDictionary[str, TenantShare] = WeakValueDictionary()

    def of(self, tenant: str) -> TenantShare:
        return self._tenants.get(tenant) or self._tenants.setdefault(
            tenant, TenantShare(self._threads, self._builds)
        )
