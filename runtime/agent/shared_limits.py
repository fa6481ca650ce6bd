"""Rate limits that count across processes. The pool's own still apply, and remain if Redis fails.

A call that Redis refuses waits in a line here, with no slot. Only the first of a line asks again.
"""

import hashlib
import secrets
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

import anyio

from runtime.errors import ErrorKind, ModelError
from runtime.scheduler.rates import pause_after_429, request_seconds, token_seconds
from runtime.scheduler.slots import Slot, Slots
from runtime.values.limits import Limits, Priority, RateLimit
from runtime.values.model import Completion, Model

if TYPE_CHECKING:
    from runtime.storage.redis.sidecar import RedisSidecar

# A third of a lease's life in sidecar.lua.
_RENEW_INTERVAL = 5.0


class _Budget(NamedTuple):
    name: str
    limit: RateLimit

    @property
    def capped(self) -> bool:
        limit = self.limit
        return bool(limit.max_in_flight or limit.requests_per_minute or limit.tokens_per_minute)

    def terms(self, tokens: int) -> tuple[str, int, float, float]:
        limit = self.limit
        cap = limit.max_in_flight or 0
        return self.name, cap, request_seconds(limit), token_seconds(limit, tokens)


_NO_LIMIT = RateLimit()


class Permit:
    """One call's leave to start."""

    def __init__(
        self,
        sidecar: "RedisSidecar",
        lease: str,
        tenant: _Budget,
        endpoint: _Budget,
        tokens: int,
        patient: bool,
    ) -> None:
        self.lease = lease
        self.tenant, self.endpoint = self.budgets = tenant, endpoint
        self.places: list[tuple[Slots, Slot]] = []
        self._sidecar = sidecar
        self._tokens = tokens
        # A call with a model to fall back on does better to get a 429 than to sit out a pause.
        self._patient = int(patient)

    async def take(self, process: str) -> tuple[float, bool]:
        """Return the seconds to wait, which are 0 on success, and whether for the tenant."""
        terms = (
            self._patient,
            *self.tenant.terms(self._tokens),
            *self.endpoint.terms(self._tokens),
        )
        wait, for_tenant = await self._sidecar.ask("take", self.lease, process, *terms) or (0, 0)
        return wait / 1000, bool(for_tenant)

    def started(self) -> None:
        """The call has its slot. Leave given to those behind it earlier would add up to a burst."""
        while self.places:
            self.places.pop()[1].release()

    def answered(self, completion: Completion) -> None:
        if used := completion.usage.input_tokens + completion.usage.output_tokens:
            self._correct(used)

    def failed(self, error: ModelError) -> None:
        if error.kind is ErrorKind.RATE_LIMIT and error.retryable:
            self._sidecar.tell("pause", self.endpoint.name, pause_after_429(error.retry_after))
            self._correct(0)

    def tell_leases(self, operation: str) -> None:
        for name, limit in self.budgets:
            if limit.max_in_flight:
                self._sidecar.tell(operation, name, self.lease)

    def _correct(self, used: int) -> None:
        for name, limit in self.budgets:
            if limit.tokens_per_minute:
                seconds = token_seconds(limit, self._tokens), token_seconds(limit, used)
                self._sidecar.tell("correct", name, *seconds)


class SharedLimits:
    def __init__(self, sidecar: "RedisSidecar", limits: Limits, slots: Slots) -> None:
        self._sidecar = sidecar
        self._slots = slots
        self._limits = limits
        # A line is as fair as the pool. A tenant's own lets two through, so that one is always
        # waiting at the endpoint, where the tenant's weight counts.
        self._one, self._two = (limits.model_copy(update={"max_concurrency": n}) for n in (1, 2))
        self._process = secrets.token_hex(8)
        self._leases = count()
        self._held: set[Permit] = set()
        # A line lasts as long as a permit has a place in it.
        self._lines: WeakValueDictionary[Hashable, Slots] = WeakValueDictionary()

    async def run(self) -> None:
        """Renew the leases of calls in flight. That also restores them after a flush."""
        while True:
            await anyio.sleep(_RENEW_INTERVAL)
            for permit in self._held:
                permit.tell_leases("hold")

    @asynccontextmanager
    async def permit(
        self, model: Model, tenant: str, user: str, priority: Priority, tokens: int, patient: bool
    ) -> AsyncIterator[Permit]:
        limits, at = self._limits, model.endpoint
        permit = Permit(
            self._sidecar,
            f"{self._process}.{next(self._leases)}",
            _Budget(self._name(tenant), limits.tenants.get(tenant, limits.default_tenant)),
            _Budget(
                self._name(at.base_url, at.model, at.credential), model.rate_limit or _NO_LIMIT
            ),
            tokens,
            patient,
        )
        try:
            await self._wait(permit, tenant, user, priority)
            self._held.add(permit)
            yield permit
        except ModelError as error:
            permit.failed(error)
            raise
        finally:
            self._held.discard(permit)
            permit.started()
            permit.tell_leases("release")

    def _name(self, *parts: str) -> str:
        # Hashed, since a base URL can hold a password.
        return f"{self._sidecar.namespace}:{hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"

    async def _wait(self, permit: Permit, tenant: str, user: str, priority: Priority) -> None:
        def join(key: Hashable) -> Slot:
            if (line := self._lines.get(key)) is None:
                line = self._lines[key] = Slots(self._one if key == endpoint or idle else self._two)
            place = line.hold(tenant=tenant, user=user, priority=priority)
            permit.places.append((line, place))
            return place

        def keeps_place() -> bool:
            # The pool can count more than Redis does: after a flush, or in an outage.
            return permit.endpoint.capped and not idle and not self._slots.holds_back(tenant)

        # Work that its tenant's limit or its priority may hold back queues apart first, so that
        # it never stands in the way of other work for the endpoint.
        endpoint, idle = permit.endpoint.name, priority is Priority.IDLE
        apart = (endpoint, tenant, idle) if idle or permit.tenant.capped else None
        if endpoint not in self._lines and apart not in self._lines:
            wait, _ = await permit.take("")
            if not wait:
                if key := (endpoint if keeps_place() else apart):
                    join(key).request(lambda place: None)
                return
        if apart:
            await join(apart).__aenter__()
        while True:
            await join(endpoint).__aenter__()
            wait, for_tenant = await permit.take(self._process)
            while wait and not for_tenant:
                await anyio.sleep(wait)
                wait, for_tenant = await permit.take(self._process)
            if wait or not keeps_place():
                permit.places.pop()[1].release()
            if not wait:
                return
            await anyio.sleep(wait)
