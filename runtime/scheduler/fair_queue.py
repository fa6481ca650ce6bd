"""Waiting requests, arranged so that blocked ones are never searched.

Tenants with work that may be able to start compete for slots. When a tenant's turn comes and its
endpoint is closed, all its work for that endpoint is parked there. An endpoint that opens lets
parked tenants back one at a time, in a fair order of its own, so one that opens for a single call
disturbs a single tenant.

A busy tenant and a busy endpoint may never be open at the same moment. A tenant that keeps missing
its turn there therefore starts no other model call until the endpoint reopens. It waits at most as
long as it has been missing, in case the endpoint hangs, and no other tenant waits for it.
"""

from collections import OrderedDict

from runtime.scheduler.backlog import Backlog, SlotRequest
from runtime.scheduler.rates import Limiter
from runtime.scheduler.shares import Shares

# Seconds of missed turns at an endpoint, after which a tenant keeps its next call for it.
_KEEP_AFTER = 5.0


class _EndpointQueue:
    """The tenants parked at an endpoint, kept for as long as any request waits for it."""

    __slots__ = ("parked", "requests")

    def __init__(self) -> None:
        self.parked = Shares()
        self.requests = 0


class FairQueue:
    def __init__(self, *, idle: bool) -> None:
        self._idle = idle
        self._backlogs: dict[Limiter, Backlog] = {}
        self._gates: dict[Limiter, _EndpointQueue] = {}
        self._ready = Shares()
        self._opened: OrderedDict[Limiter, None] = OrderedDict()

    def add(self, request: SlotRequest, now: float) -> None:
        tenant, endpoint = request.tenant, request.endpoint
        if tenant not in self._backlogs:
            self._backlogs[tenant] = Backlog()
        backlog = self._backlogs[tenant]
        backlog.add(request)
        if endpoint is not None:
            gate = self._gates.get(endpoint) or self._gates.setdefault(endpoint, _EndpointQueue())
            gate.requests += 1
            if gate.parked or endpoint.opens_at() > now:
                self._park(tenant, endpoint, now)
                return
        backlog.unpark(endpoint)
        self._ready.join(tenant, now)

    def remove(self, request: SlotRequest) -> None:
        tenant, endpoint = request.tenant, request.endpoint
        backlog = self._backlogs[tenant]
        backlog.remove(request)
        if endpoint is not None:
            gate = self._gates[endpoint]
            gate.requests -= 1
            if not backlog.wants(endpoint):
                self._forget_misses(tenant, endpoint)
            if not gate.requests:
                del self._gates[endpoint]
                self._opened.pop(endpoint, None)
            elif not backlog.wants(endpoint):
                gate.parked.leave(tenant)
        if not backlog:
            del self._backlogs[tenant]
            self._ready.leave(tenant)
            if not self._backlogs:
                self._ready = Shares()  # Nobody is waiting, so nobody is owed anything.

    def opened(self, meter: Limiter, now: float) -> None:
        """Note that a tenant's or an endpoint's limits admit a call."""
        if meter in self._backlogs:
            self._ready.join(meter, now)
        elif meter in self._gates and self._gates[meter].parked:
            self._opened[meter] = None

    def take(self, now: float) -> SlotRequest | None:
        """Remove and return the request that should start next, if any can."""
        while self._opened or self._ready:
            if self._opened:
                self._unpark_one(now)
            if self._ready and (request := self._offer(self._ready.first(now), now)):
                self._serve(request, now)
                return request
        return None

    def _offer(self, tenant: Limiter, now: float) -> SlotRequest | None:
        backlog = self._backlogs[tenant]
        model_calls = tenant.opens_at() <= now
        if model_calls and (kept := tenant.kept_for) is not None and now < tenant.kept_until:
            model_calls = False
            if not self._idle:
                if kept.opens_at() <= now:
                    backlog.unpark(kept)
                    return backlog.oldest(kept)
                self._park(tenant, kept, now)
        while request := backlog.first(now, model_calls=model_calls):
            if request.endpoint is None or request.endpoint.opens_at() <= now:
                return request
            self._park(tenant, request.endpoint, now)
        self._ready.leave(tenant)
        return None

    def _serve(self, request: SlotRequest, now: float) -> None:
        tenant, endpoint = request.tenant, request.endpoint
        self._backlogs[tenant].served(request)
        request.accounts = (self._ready.start(tenant, now),)
        if endpoint is not None:
            self._forget_misses(tenant, endpoint)
            parked = self._gates[endpoint].parked
            request.accounts += (parked.start(tenant, now),)
            if parked:
                self._park(tenant, endpoint, now)  # Its next call queues with the others.
        self.remove(request)

    def _forget_misses(self, tenant: Limiter, endpoint: Limiter) -> None:
        self._backlogs[tenant].missed_since.pop(endpoint, None)
        if not self._idle and tenant.kept_for is endpoint:
            tenant.keep(None)

    def _park(self, tenant: Limiter, endpoint: Limiter, now: float) -> None:
        self._backlogs[tenant].park(endpoint)
        self._gates[endpoint].parked.join(tenant, now)

    def _unpark_one(self, now: float) -> None:
        endpoint, _ = self._opened.popitem(last=False)
        parked = self._gates[endpoint].parked
        if not parked or endpoint.opens_at() > now:
            return
        tenant = parked.pop(now)
        if not self._idle and tenant.opens_at() > now:
            missed = now - self._backlogs[tenant].missed_since.setdefault(endpoint, now)
            if missed >= _KEEP_AFTER and tenant.kept_until <= now:
                tenant.keep(endpoint, now + missed)
        self._backlogs[tenant].unpark(endpoint)
        self._ready.join(tenant, now)
        if parked:
            self._opened[endpoint] = None
