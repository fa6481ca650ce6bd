"""A semaphore whose waiters are served in the scheduler's fair order."""

from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from time import monotonic

import anyio

from runtime.concurrency.threads import make_call_on_loop
from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.fair_queue import FairQueue
from runtime.scheduler.plans import limit_of
from runtime.scheduler.rates import Limiter
from runtime.values.limits import Limits, Priority


class FairSemaphore:
    """Admits `capacity` holders at a time, by tenant, then priority, then user.

    It takes only the tenants' weights from `limits`. It applies no rate limit, so it needs no timer
    and no task.
    """

    def __init__(self, capacity: int, limits: Limits) -> None:
        self._free = capacity
        self._limits = limits
        self._tenants: dict[str, Limiter] = {}
        self._queue, self._idle_queue = FairQueue(idle=False), FairQueue(idle=True)

    @asynccontextmanager
    async def hold(self, tenant: str, user: str) -> AsyncIterator[None]:
        """Wait to be admitted, and hold the semaphore for an `async with`."""
        granted = anyio.Event()
        request = self.request(tenant, user, Priority.MEDIUM, granted.set)
        try:
            if request.state is RequestState.WAITING:
                await granted.wait()
            yield
        finally:
            self.release(request)

    def request(
        self, tenant: str, user: str, priority: Priority, on_grant: Callable[[], object] | None
    ) -> SlotRequest:
        """Return a request that holds the semaphore already, or that waits for it.

        `on_grant` is called when a request that had to wait is admitted. Always `release` the
        request, whether or not it was admitted.
        """
        owner = self._tenants.get(tenant)
        if owner is None:
            weight = limit_of(self._limits, tenant).weight
            owner = self._tenants[tenant] = Limiter(tenant, None, weight)
        now = anyio.current_time()
        request = SlotRequest(owner, user, priority, None, 0, now, on_grant)
        if self._free:  # Nobody is waiting, since `release` hands a free unit on at once.
            self._admit(request)
        else:
            owner.waiting += 1
            self._queue_of(request).add(request, now)
        return request

    def release(self, request: SlotRequest) -> None:
        """Stop holding the semaphore, or stop waiting for it. Call this once for each request."""
        self._release(request, anyio.current_time())

    def release_after(self, request: SlotRequest, work: Future[None]) -> None:
        """In place of `release`, hold the semaphore until a thread has ended `work`."""
        # A callback of the loop is in no task, so anyio could not tell it the time.
        call_on_loop, offset = make_call_on_loop(), anyio.current_time() - monotonic()
        work.add_done_callback(
            lambda _: call_on_loop(lambda: self._release(request, monotonic() + offset))
        )

    def _release(self, request: SlotRequest, now: float) -> None:
        owner = request.tenant
        if request.state is RequestState.WAITING:
            owner.waiting -= 1
            self._queue_of(request).remove(request)
        else:
            owner.running -= 1
            self._free += 1
            request.stop_charging(now)
        request.state = RequestState.ENDED
        if not owner.waiting and not owner.running:
            del self._tenants[str(owner.key)]
        if self._free and (following := self._queue.take(now) or self._idle_queue.take(now)):
            following.tenant.waiting -= 1
            self._admit(following)
            if following.on_grant is not None:
                following.on_grant()

    def _admit(self, request: SlotRequest) -> None:
        self._free -= 1
        request.tenant.running += 1
        request.state = RequestState.RUNNING

    def _queue_of(self, request: SlotRequest) -> FairQueue:
        return self._idle_queue if request.priority is Priority.IDLE else self._queue
