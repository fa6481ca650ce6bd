"""The threads on which indexes are built and searched."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio

T = TypeVar("T")

THREADS = 8
THREADS_OF_TENANT = 2


class Share:
    """One tenant's way to the threads. However large its scopes, it leaves most of them free."""

    def __init__(self, threads: anyio.CapacityLimiter) -> None:
        self._threads = threads
        self._own = anyio.Semaphore(THREADS_OF_TENANT)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._own:
            return await anyio.to_thread.run_sync(work, limiter=self._threads)


class Threads:
    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(THREADS)
        self._shares: WeakValueDictionary[str, Share] = WeakValueDictionary()

    def of(self, tenant: str) -> Share:
        return self._shares.get(tenant) or self._shares.setdefault(tenant, Share(self._threads))
