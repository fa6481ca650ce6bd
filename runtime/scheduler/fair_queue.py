"""The waiting requests, arranged so that picking the next one never searches the blocked ones.

Tenants with work that may be able to start compete for slots. When a tenant is picked and its next
request is for a closed endpoint, all its work for that endpoint is *parked* there. An endpoint that
opens unparks tenants one at a time, in a fair order of its own. So an endpoint that opens for a
single call costs the work of a single tenant.

A model call needs its tenant and its endpoint to be open at the same moment. If both are busy, that
may never happen: the tenant spends each of its openings on another endpoint. So a tenant that keeps
missing an endpoint's openings *reserves* its next model call for it, and starts no other until
then. In case the endpoint hangs, the reservation lasts only as long as the tenant has been missing
it. No other tenant is held up.
"""

from collections import OrderedDict

from runtime.scheduler.backlog import Backlog, SlotRequest
from runtime.scheduler.rates import Limiter
from runtime.scheduler.shares import Shares

# A tenant reserves its next call for an endpoint after missing its openings for this many seconds.
_RESERVE_AFTER = 5.0


class _EndpointQueue:
    """The tenants parked at an endpoint, kept for as long as any request waits for it."""

    __slots__ = ("parked", "requests")

    def __init__(self) -> None:
        self.parked = Shares()
        self.requests = 0


class FairQueue:
    """Waiting requests, in the order of tenant, then priority, then user.

    `idle` marks the queue of idle-priority work, which honours reservations but never makes one.
    """

    def __init__(self, *, idle: bool) -> None:
        self._idle = idle
        self._backlogs: dict[Limiter, Backlog] = {}
        self._endpoints: dict[Limiter, _EndpointQueue] = {}
        self._competing = Shares()
        self._opened: OrderedDict[Limiter, None] = OrderedDict()

    def add(self, request: SlotRequest, now: float) -> None:
        """Queue a request. It is parked if its endpoint is closed or others are parked there."""
        tenant, endpoint = request.tenant, request.endpoint
        if tenant not in self._backlogs:
            self._backlogs[tenant] = Backlog()
        backlog = self._backlogs[tenant]
        backlog.add(request)
        if endpoint is not None:
            waiters = self._endpoints.get(endpoint) or self._endpoints.setdefault(
                endpoint, _EndpointQueue()
            )
            waiters.requests += 1
            if waiters.parked or endpoint.opens_at() > now:
                self._park(tenant, endpoint, now)
                return
        backlog.unpark(endpoint)
        self._competing.join(tenant, now)

    def remove(self, request: SlotRequest) -> None:
        """Remove a request that has started or was withdrawn."""
        tenant, endpoint = request.tenant, request.endpoint
        backlog = self._backlogs[tenant]
        backlog.remove(request)
        if endpoint is not None:
            waiters = self._endpoints[endpoint]
            waiters.requests -= 1
            if not backlog.wants(endpoint):
                self._forget_misses(tenant, endpoint)
            if not waiters.requests:
                del self._endpoints[endpoint]
                self._opened.pop(endpoint, None)
            elif not backlog.wants(endpoint):
                waiters.parked.leave(tenant)
        if not backlog:
            del self._backlogs[tenant]
            self._competing.leave(tenant)
            if not self._backlogs:
                self._competing = Shares()  # Nobody is waiting, so nobody is owed anything.

    def opened(self, limiter: Limiter, now: float) -> None:
        """Note that a tenant's or an endpoint's limits admit a call."""
        if limiter in self._backlogs:
            self._competing.join(limiter, now)
        elif limiter in self._endpoints and self._endpoints[limiter].parked:
            self._opened[limiter] = None

    def take(self, now: float) -> SlotRequest | None:
        """Remove and return the request that should start next, if any can."""
        while self._opened or self._competing:
            if self._opened:
                self._unpark_one(now)
            if self._competing and (request := self._next_of(self._competing.first(now), now)):
                self._serve(request, now)
                return request
        return None

    def _next_of(self, tenant: Limiter, now: float) -> SlotRequest | None:
        """Return the tenant's next request that can start, or stop the tenant competing."""
        backlog = self._backlogs[tenant]
        model_calls = tenant.opens_at() <= now
        if (
            model_calls
            and (reserved := tenant.reserved_for) is not None
            and now < tenant.reserved_until
        ):
            model_calls = False
            if not self._idle:
                if reserved.opens_at() <= now:
                    backlog.unpark(reserved)
                    return backlog.oldest(reserved)
                self._park(tenant, reserved, now)
        while request := backlog.first(now, model_calls=model_calls):
            if request.endpoint is None or request.endpoint.opens_at() <= now:
                return request
            self._park(tenant, request.endpoint, now)
        self._competing.leave(tenant)
        return None

    def _serve(self, request: SlotRequest, now: float) -> None:
        tenant, endpoint = request.tenant, request.endpoint
        self._backlogs[tenant].served(request)
        request.accounts = (self._competing.start(tenant, now),)
        if endpoint is not None:
            self._forget_misses(tenant, endpoint)
            parked = self._endpoints[endpoint].parked
            request.accounts += (parked.start(tenant, now),)
            if parked:
                self._park(tenant, endpoint, now)  # Its next call queues with the others.
        self.remove(request)

    def _forget_misses(self, tenant: Limiter, endpoint: Limiter) -> None:
        self._backlogs[tenant].missed_since.pop(endpoint, None)
        if not self._idle and tenant.reserved_for is endpoint:
            tenant.reserve(None)

    def _park(self, tenant: Limiter, endpoint: Limiter, now: float) -> None:
        self._backlogs[tenant].park(endpoint)
        self._endpoints[endpoint].parked.join(tenant, now)

    def _unpark_one(self, now: float) -> None:
        """Let the first tenant parked at an open endpoint compete for a slot again."""
        endpoint, _ = self._opened.popitem(last=False)
        parked = self._endpoints[endpoint].parked
        if not parked or endpoint.opens_at() > now:
            return
        tenant = parked.pop(now)
        if not self._idle and tenant.opens_at() > now:
            missed = now - self._backlogs[tenant].missed_since.setdefault(endpoint, now)
            if missed >= _RESERVE_AFTER and tenant.reserved_until <= now:
                tenant.reserve(endpoint, now + missed)
        self._backlogs[tenant].unpark(endpoint)
        self._competing.join(tenant, now)
        if parked:
            self._opened[endpoint] = None
