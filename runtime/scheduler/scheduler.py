"""Who gets a slot next. Plain synchronous policy: every method is told the time."""

from types import MappingProxyType

from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.fair_queue import FairQueue
from runtime.scheduler.heap import Heap
from runtime.scheduler.rates import AdaptivePace, Limiter
from runtime.scheduler.statistics import PoolStatistics, WorkStatistics
from runtime.values.limits import Limits, Priority, RateLimit, TenantLimit
from runtime.values.model import Endpoint


class Scheduler:
    """After any change, and at `wake_at`, call `grant` until it returns None."""

    def __init__(self, limits: Limits) -> None:
        self._slots = limits.max_concurrency
        self._terms = {name: _terms(limit) for name, limit in limits.tenants.items()}
        self._default_terms = _terms(limits.default_tenant)
        self._tenants: dict[str, Limiter] = {}
        self._endpoints: dict[Endpoint, Limiter] = {}
        self._line, self._idle_line = FairQueue(idle=False), FairQueue(idle=True)
        # Meters that will open for waiting work, or can be forgotten.
        self._timers: Heap[Limiter] = Heap()
        self._running = self._waiting = self._started = self._throttled = 0
        self._waited = 0.0
        self._settled = True  # Nothing has changed since `grant` last found nothing to start.

    def wake_at(self) -> float:
        """When time alone next changes something; infinity if it never does."""
        return self._timers.lowest_key()

    def holds_back(self, tenant: str, now: float) -> bool:
        """Whether the tenant's own limits would make a model call wait."""
        meter = self._tenants.get(tenant)
        return meter is not None and meter.opens_at() > now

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
        """Return a request that is running already, or waiting.

        The latest `rate_limit` given for an endpoint applies to all of its calls.
        """
        owner = self._tenants.get(tenant)
        if owner is None:
            terms = self._terms.get(tenant, self._default_terms)
            owner = self._tenants[tenant] = Limiter(tenant, *terms)
        free = self._running < self._slots and (
            not self._waiting or (self._settled and self.wake_at() > now)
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
            self._line_of(request).add(request, now)
            self._review_both(request, now)
        return request

    def grant(self, now: float) -> SlotRequest | None:
        """Start the next waiting request, if there is a slot and its limits allow."""
        while self._timers.lowest_key() <= now:
            self._review(self._timers.pop(), now)
        request = None
        if self._waiting and self._running < self._slots:
            request = self._line.take(now) or self._idle_line.take(now)
        self._settled = request is None
        if request is not None:
            self._count_waiting(request, -1)
            self._start(request, now)
            self._review_both(request, now)
        return request

    def end(self, request: SlotRequest, now: float, *, succeeded: bool = False) -> None:
        """Withdraw a waiting request or release a running one. Ending it again does nothing."""
        state, request.state = request.state, RequestState.ENDED
        if state is RequestState.ENDED:
            return
        if state is RequestState.WAITING:
            self._count_waiting(request, -1)
            self._line_of(request).remove(request)
        else:
            self._stop(request, now, succeeded)
        self._review_both(request, now)

    def used(self, request: SlotRequest, tokens: int, now: float) -> None:
        """Replace a running model call's estimate with what it used."""
        if request.endpoint is None:
            return
        for meter in request.tenant, request.endpoint:
            if meter.pace is not None:
                meter.pace.correct(request.tokens, tokens, now)
                self._review(meter, now)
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
        endpoint.backoff = endpoint.backoff or AdaptivePace()
        endpoint.backoff.throttled(retry_after, request.started_at, now)
        self._review(endpoint, now)

    def statistics(self) -> PoolStatistics:
        return PoolStatistics(
            self._running,
            self._waiting,
            self._started,
            self._waited,
            self._throttled,
            MappingProxyType({key: _snapshot(meter) for key, meter in self._tenants.items()}),
            MappingProxyType({key: _snapshot(meter) for key, meter in self._endpoints.items()}),
        )

    def _line_of(self, request: SlotRequest) -> FairQueue:
        return self._idle_line if request.priority is Priority.IDLE else self._line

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
        for meter in (tenant,) if endpoint is None else (tenant, endpoint):
            meter.running += 1
            meter.started += 1
            meter.waited += waited
            if endpoint is not None:
                meter.start_call(request.tokens, now)

    def _stop(self, request: SlotRequest, now: float, succeeded: bool) -> None:
        self._running -= 1
        request.tenant.running -= 1
        for account in request.accounts:
            account.shares.stop(account, now)
        request.accounts = ()
        if (endpoint := request.endpoint) is None:
            return
        request.tenant.in_flight -= 1
        endpoint.in_flight -= 1
        endpoint.running -= 1
        if endpoint.backoff is not None and succeeded and not request.throttled:
            endpoint.backoff.succeeded(request.started_at, now)
            if endpoint.backoff.recovered:
                endpoint.backoff = None

    def _review_both(self, request: SlotRequest, now: float) -> None:
        self._review(request.tenant, now)
        if request.endpoint is not None:
            self._review(request.endpoint, now)

    def _review(self, meter: Limiter, now: float) -> None:
        """Act on a meter's change: let its work through, time its next change, or forget it."""
        self._settled = False
        self._timers.discard(meter)
        if meter.waiting:
            if (at := meter.opens_at()) <= now:
                self._line.opened(meter, now)
                self._idle_line.opened(meter, now)
                if meter.kept_until > now:
                    self._timers.set(meter, meter.kept_until)
            else:
                self._timers.set(meter, at)
        elif meter.running:
            return
        elif (at := meter.expires_at()) > now:
            self._timers.set(meter, at)
        elif isinstance(meter.key, str):
            del self._tenants[meter.key]
        else:
            del self._endpoints[meter.key]


def _terms(limit: TenantLimit) -> tuple[RateLimit | None, float]:
    capped = limit.max_in_flight or limit.requests_per_minute or limit.tokens_per_minute
    return limit if capped else None, limit.weight


def _snapshot(meter: Limiter) -> WorkStatistics:
    return WorkStatistics(
        meter.running, meter.waiting, meter.started, meter.waited, meter.throttled
    )
