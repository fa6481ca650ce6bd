"""The threads on which indexes are built and searched."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio

T = TypeVar("T")

THREADS = 8
THREADS_OF_TENANT = 2


class TenantThreads:
    """One tenant's access to the threads. However large its scopes, it leaves most of them free."""

    def __init__(self, threads: anyio.CapacityLimiter) -> None:
        self._threads = threads
        self._tenant_limit = anyio.Semaphore(THREADS_OF_TENANT)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._tenant_limit:
            return await anyio.to_thread.run_sync(work, limiter=self._threads)


class IndexThreads:
    """A tenant's limit is kept only for as long as one of its indexes refers to it."""

    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(THREADS)
        self._tenants: WeakValueDictionary[str, TenantThreads] = WeakValueDictionary()

    def of(self, tenant: str) -> TenantThreads:
        return self._tenants.get(tenant) or self._tenants.setdefault(
            tenant, TenantThreads(self._threads)
        )
