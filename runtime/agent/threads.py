"""The threads of sync tools. A thread counts until its function returns, even if nobody waits."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio

from runtime.concurrency.threads import make_call_on_loop
from runtime.scheduler.places import Place, Places
from runtime.values.keys import SessionKey


class ToolThreads:
    """One tenant can have `max_of_tenant` threads, and all together twice as many."""

    def __init__(self, max_of_tenant: int) -> None:
        self._places = Places(2 * max_of_tenant, max_of_tenant)
        # It only keeps tools off the host's limiter. A limiter cannot be the bound, since asyncio
        # frees an abandoned thread's token at once, and it knows no tenants.
        self._limiter = anyio.CapacityLimiter(math.inf)

    @contextmanager
    def reserve(self, key: SessionKey) -> Iterator["ToolThread"]:
        """Queue for a thread. Leaving gives it up, unless a function has started on it."""
        place = self._places.request(key.tenant, key.user)
        release = partial(self._places.release, place)
        thread = ToolThread(place, release, self._limiter)
        try:
            yield thread
        finally:
            if not thread.has_started:
                release()


class ToolThread:
    """The right to run one function."""

    def __init__(
        self, place: Place, release: Callable[[], None], limiter: anyio.CapacityLimiter
    ) -> None:
        self._place = place
        self._release = release
        self._limiter = limiter
        # It is settled when `run` ends: a function that has not started by then never will.
        self.has_started = False

    async def wait(self, seconds: float) -> bool:
        """Wait that long at most for the thread to be ours, and return whether it is."""
        with anyio.move_on_after(seconds):
            await self._place.granted.wait()
        return self._place.granted.is_set()

    async def run(self, function: Callable[[], Any]) -> Any:
        """Return the function's result. Cancelling leaves it running, if it has started."""
        call_on_loop = make_call_on_loop()
        # The thread takes this to start, and the loop to call the start off. Only one can.
        start = threading.Lock()

        def work() -> Any:
            if not start.acquire(blocking=False):
                return None
            try:
                return function()
            finally:
                call_on_loop(self._release)

        try:
            return await anyio.to_thread.run_sync(
                work, abandon_on_cancel=True, limiter=self._limiter
            )
        finally:
            self.has_started = not start.acquire(blocking=False)
