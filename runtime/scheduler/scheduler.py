"""Decides which request gets a slot next.

This is plain synchronous policy. Every method is told the time, and none waits. slots.py drives it
from an event loop, and the tests drive it from a simulated clock.

A request has three states:

    ask() ──▶ WAITING ──grant()──▶ RUNNING ──end()──▶ ENDED

`ask` returns a request that is RUNNING already if nothing stands in its way, and `end` also
withdraws one that is WAITING. Any request needs a free slot. A model call, which is a request with
an endpoint, also needs the `Limiter` of its tenant and that of its endpoint to be open.

Among the requests that can start, shares.py picks the tenant, and backlog.py picks that tenant's
priority and user. fair_queue.py joins the two, and sets blocked requests aside. Idle-priority work
has a queue of its own, which is served only when the other has nothing that can start.

Invariants:

- At most `max_concurrency` requests are RUNNING, and a running one is never stopped for another.
- Once `grant` has returned None, no waiting request can start before the next change or `wake_at`.
- A waiting request holds no slot and has been charged nothing, so withdrawing it needs no refund.
- Every change to a limiter that could let waiting work start is followed by `_refresh`.
- A limiter exists only while it has work, or a cost or pause that has not yet passed. So memory
  follows the current work, and not the number of tenants ever seen.

Races:

- A request can arrive after a slot came free or a timer fell due, but before `grant` was called.
  `ask` then queues it, so that it cannot overtake those that wait.
- A waiter can be cancelled just as it is granted its slot. `end` accepts a request in any state, so
  the waiter need not know which came first.
- A 429 must be reported with `throttled` before its call's tokens are refunded or its slot is
  released. Otherwise another call would start before the pause does.
"""

from types import MappingProxyType

from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.fair_queue import FairQueue
from runtime.scheduler.heap import Heap
from runtime.scheduler.plans import limit_of, plans_of
from runtime.scheduler.rates import AdaptivePace, Limiter, has_caps
from runtime.scheduler.statistics import PoolStatistics, WorkStatistics
from runtime.values.limits import Limits, Priority, RateLimit, TenantLimit
from runtime.values.model import Endpoint


class Scheduler:
    """Gives out slots. After any change, and at `wake_at`, call `grant` until it returns None."""

    def __init__(self, limits: Limits) -> None:
        self._slots = limits.max_concurrency
        self._limits, self._plans = limits, plans_of(limits)
        self._tenants: dict[str, Limiter] = {}
        self._endpoints: dict[Endpoint, Limiter] = {}
        self._queue, self._idle_queue = FairQueue(idle=False), FairQueue(idle=True)
        # When each limiter will open for its waiting work, or can be dropped.
        self._timers: Heap[Limiter] = Heap()
        self._running = self._waiting = self._started = self._throttled = 0
        self._waited = 0.0
        # True while nothing has changed since `grant` last found nothing to start.
        self._nothing_can_start = True

    def wake_at(self) -> float:
        """Return when the passing of time next changes something, or infinity if never."""
        return self._timers.lowest_key()

    def is_tenant_limited(self, tenant: str, now: float) -> bool:
        """Whether the tenant's own limits would make a model call wait."""
        limiter = self._tenants.get(tenant)
        return limiter is not None and limiter.opens_at() > now

    def ask(
        self,
        now: float,
        tenant: str,
        user: str,
        priority: Priority = Priority.MEDIUM,
        endpoint: Endpoint | None = None,
        rate_limit: RateLimit | None = None,
        tokens: int = 0,
    ) -> SlotRequest:
        """Ask for a slot, and return a request that is running already or is waiting.

        Work with an `endpoint` is a model call of about `tokens` tokens. The latest `rate_limit`
        given for an endpoint applies to all of its calls.
        """
        owner = self._tenants.get(tenant)
        if owner is None:
            settings = _tenant_settings(limit_of(self._limits, tenant))
            owner = self._tenants[tenant] = Limiter(tenant, *settings)
            owner.is_held = self._plans is not None and self._plans.is_awaited(tenant)
        # Skip the queue only if that overtakes no waiting request which could start.
        free = self._running < self._slots and (
            not self._waiting or (self._nothing_can_start and self.wake_at() > now)
        )
        target = None
        if endpoint is not None:
            target = self._endpoints.get(endpoint)
            if target is None:
                target = self._endpoints[endpoint] = Limiter(endpoint, None)
            if rate_limit is not None:
                target.set_limit(rate_limit)
            free = free and not (owner.waiting or target.waiting)
            free = free and owner.opens_at() <= now and target.opens_at() <= now
        request = SlotRequest(owner, user, priority, target, tokens, now)
        if free:
            self._start(request, now)
        else:
            self._count_waiting(request, 1)
            self._queue_of(request).add(request, now)
            self._refresh_both(request, now)
        return request

    def grant(self, now: float) -> SlotRequest | None:
        """Start and return the next waiting request, if a slot is free and its limits allow."""
        while self._timers.lowest_key() <= now:
            self._refresh(self._timers.pop(), now)
        request = None
        if self._waiting and self._running < self._slots:
            request = self._queue.take(now) or self._idle_queue.take(now)
        self._nothing_can_start = request is None
        if request is not None:
            self._count_waiting(request, -1)
            self._start(request, now)
            self._refresh_both(request, now)
        return request

    def end(self, request: SlotRequest, now: float, *, succeeded: bool = False) -> None:
        """Withdraw a waiting request or release a running one. Ending it again does nothing."""
        state, request.state = request.state, RequestState.ENDED
        if state is RequestState.ENDED:
            return
        if state is RequestState.WAITING:
            self._count_waiting(request, -1)
            self._queue_of(request).remove(request)
        else:
            self._stop(request, now, succeeded)
        self._refresh_both(request, now)

    def used(self, request: SlotRequest, tokens: int, now: float) -> None:
        """Replace a running model call's estimate with what it used."""
        if request.endpoint is None:
            return
        for limiter in request.tenant, request.endpoint:
            if limiter.pace is not None:
                limiter.pace.correct(request.tokens, tokens, now)
                self._refresh(limiter, now)
        request.tokens = tokens

    def throttled(self, request: SlotRequest, retry_after: float | None, now: float) -> None:
        """Pause the endpoint of a running model call that got a 429."""
        endpoint = request.endpoint
        if endpoint is None:
            return
        request.throttled = True
        self._throttled += 1
        request.tenant.throttled += 1
        endpoint.throttled += 1
        endpoint.adaptive_pace = endpoint.adaptive_pace or AdaptivePace()
        endpoint.adaptive_pace.throttled(retry_after, request.started_at, now)
        self._refresh(endpoint, now)

    def plan_changed(self, tenant: str, now: float) -> None:
        """Apply the tenant's latest limits, also to the work that already waits."""
        if limiter := self._tenants.get(tenant):
            limiter.is_held = False
            limiter.change_plan(*_tenant_settings(limit_of(self._limits, tenant)))
            self._refresh(limiter, now)

    def statistics(self) -> PoolStatistics:
        """Return a snapshot of the counts."""
        return PoolStatistics(
            self._running,
            self._waiting,
            self._started,
            self._waited,
            self._throttled,
            MappingProxyType({key: _snapshot(limiter) for key, limiter in self._tenants.items()}),
            MappingProxyType({key: _snapshot(limiter) for key, limiter in self._endpoints.items()}),
        )

    def _queue_of(self, request: SlotRequest) -> FairQueue:
        return self._idle_queue if request.priority is Priority.IDLE else self._queue

    def _count_waiting(self, request: SlotRequest, change: int) -> None:
        self._waiting += change
        request.tenant.waiting += change
        if request.endpoint is not None:
            request.endpoint.waiting += change

    def _start(self, request: SlotRequest, now: float) -> None:
        request.state, request.started_at = RequestState.RUNNING, now
        tenant, endpoint, waited = request.tenant, request.endpoint, now - request.asked_at
        self._running += 1
        self._started += 1
        self._waited += waited
        for limiter in (tenant,) if endpoint is None else (tenant, endpoint):
            limiter.running += 1
            limiter.started += 1
            limiter.waited += waited
            if endpoint is not None:
                limiter.start_call(request.tokens, now)

    def _stop(self, request: SlotRequest, now: float, succeeded: bool) -> None:
        self._running -= 1
        request.tenant.running -= 1
        request.stop_charging(now)
        if (endpoint := request.endpoint) is None:
            return
        request.tenant.in_flight -= 1
        endpoint.in_flight -= 1
        endpoint.running -= 1
        if endpoint.adaptive_pace is not None and succeeded and not request.throttled:
            endpoint.adaptive_pace.succeeded(request.started_at, now)
            if endpoint.adaptive_pace.recovered:
                endpoint.adaptive_pace = None

    def _refresh_both(self, request: SlotRequest, now: float) -> None:
        self._refresh(request.tenant, now)
        if request.endpoint is not None:
            self._refresh(request.endpoint, now)

    def _refresh(self, limiter: Limiter, now: float) -> None:
        """After a limiter has changed, let its work compete, set its timer, or drop it."""
        self._nothing_can_start = False
        self._timers.discard(limiter)
        if limiter.waiting:
            if (at := limiter.opens_at()) <= now:
                self._queue.opened(limiter, now)
                self._idle_queue.opened(limiter, now)
                if limiter.reserved_until > now:
                    self._timers.set(limiter, limiter.reserved_until)
            else:
                self._timers.set(limiter, at)
        elif limiter.running:
            return
        elif (at := limiter.expires_at()) > now:
            self._timers.set(limiter, at)
        elif isinstance(limiter.key, str):
            del self._tenants[limiter.key]
        else:
            del self._endpoints[limiter.key]


def _tenant_settings(limit: TenantLimit) -> tuple[RateLimit | None, float]:
    return limit if has_caps(limit) else None, limit.weight


def _snapshot(limiter: Limiter) -> WorkStatistics:
    return WorkStatistics(
        limiter.running, limiter.waiting, limiter.started, limiter.waited, limiter.throttled
    )
