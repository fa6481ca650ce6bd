"""Rate limits that count across processes, kept in Redis.

A call first gets a permit from Redis, and then a slot from the pool. The pool's own limits still
apply, and are all that remains while Redis is down, when every request for a permit succeeds.

Redis either charges a call at once or refuses it, and says how long to wait. A refused call waits
in this process, with no slot, in up to two fair queues:

1. Its tenant's queue, if the tenant has limits of its own or the call has idle priority. Such calls
   can be held back for reasons that do not apply to others, so they must not fill the next queue.
2. The endpoint's queue. Only the call at its head asks Redis again.

Invariants:

- A call that waits has been charged nothing in Redis.
- A call that Redis refuses because of its tenant leaves the endpoint's queue while it waits, so it
  holds up no other tenant.
- A call that has its permit stays at the head of a limited endpoint's queue until it has its slot.
  Otherwise later calls would get permits while it waits for a slot, and all would start at once.
  `_blocks_endpoint` has the exceptions.
- A queue exists only while some call is in it.

A call can be cancelled after Redis has granted its permit but before the answer arrives. So its
leases are released however it ends, and the sidecar sends that after the request. The leases of a
process that dies expire.
"""

import hashlib
import secrets
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.call_limits import Limited, LocalLimits, Permit
from runtime.errors import ModelError
from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.plans import limit_of
from runtime.scheduler.rates import (
    has_caps,
    pause_after_429,
    pauses_endpoint,
    request_seconds,
    token_seconds,
    used_tokens,
)
from runtime.scheduler.semaphore import FairSemaphore
from runtime.scheduler.slots import Slot, Slots
from runtime.values.limits import Limits, Priority, RateLimit
from runtime.values.model import Completion

if TYPE_CHECKING:  # It needs the extra `redis`.
    from runtime.storage.redis.sidecar import RedisSidecar

# This is a third of LEASE_LIFE in sidecar.lua.
_RENEW_INTERVAL = 5.0
_NO_LIMIT = RateLimit()


class _Budget(NamedTuple):
    """A tenant's or an endpoint's limit, and the name under which Redis counts it."""

    name: str
    limit: RateLimit

    def arguments(self, tokens: int) -> tuple[str, int, float, float]:
        """Return the name, the cap on calls in flight, and a call's two costs in seconds."""
        limit = self.limit
        cap = limit.max_in_flight or 0
        return self.name, cap, request_seconds(limit), token_seconds(limit, tokens)


class SharedPermit:
    """One attempt's dealings with Redis. `lease` names it among the calls in flight."""

    def __init__(
        self,
        sidecar: "RedisSidecar",
        lease: str,
        tenant: _Budget,
        endpoint: _Budget,
        tokens: int,
        can_fall_back: bool,
    ) -> None:
        self.tenant, self.endpoint = self._budgets = tenant, endpoint
        self._sidecar = sidecar
        self._lease = lease
        self._tokens = tokens
        self._obeys_pause = int(not can_fall_back)

    async def take(self, process: str) -> tuple[float, bool]:
        """Ask to start. Return the seconds to wait, 0 if granted, and whether the tenant is why.

        A refusal puts `process` in Redis's queue of processes for the endpoint, unless it is "".
        """
        budgets = *self.tenant.arguments(self._tokens), *self.endpoint.arguments(self._tokens)
        answer = await self._sidecar.ask("take", self._lease, process, self._obeys_pause, *budgets)
        milliseconds, tenant_is_cause = answer or (0, 0)
        return milliseconds / 1000, bool(tenant_is_cause)

    def record_completion(self, completion: Completion) -> None:
        """Charge the call for its reported usage. With none reported, the estimate stands."""
        if used := used_tokens(completion):
            self._correct(used)

    def record_error(self, error: ModelError) -> None:
        """If the call got a 429, pause its endpoint in every process and refund its tokens."""
        if pauses_endpoint(error):
            self._sidecar.tell("pause", self.endpoint.name, pause_after_429(error.retry_after))
            self._correct(0)

    def renew(self) -> None:
        """Keep counting the call as in flight."""
        self._update_leases("hold")

    def release(self) -> None:
        """Stop counting the call as in flight. It is harmless if the permit was never granted."""
        self._update_leases("release")

    def _update_leases(self, operation: str) -> None:
        for name, limit in self._budgets:
            if limit.max_in_flight:
                self._sidecar.tell(operation, name, self._lease)

    def _correct(self, used: int) -> None:
        for name, limit in self._budgets:
            if limit.tokens_per_minute:
                seconds = token_seconds(limit, self._tokens), token_seconds(limit, used)
                self._sidecar.tell("correct", name, *seconds)


class _PermitAndSlot(NamedTuple):
    permit: SharedPermit
    slot: Slot

    def record_completion(self, completion: Completion) -> None:
        self.slot.record_completion(completion)
        self.permit.record_completion(completion)


class _Waiter:
    """One call's positions in this process's queues, in the order in which it joined them."""

    def __init__(self, tenant: str, user: str, priority: Priority) -> None:
        self.tenant, self.user, self.priority = tenant, user, priority
        self._positions: list[tuple[FairSemaphore, SlotRequest]] = []

    def join(self, queue: FairSemaphore, at_head: anyio.Event | None = None) -> SlotRequest:
        on_grant = None if at_head is None else at_head.set
        request = queue.request(self.tenant, self.user, self.priority, on_grant)
        self._positions.append((queue, request))
        return request

    async def reach_head(self, queue: FairSemaphore) -> None:
        at_head = anyio.Event()
        if self.join(queue, at_head).state is RequestState.WAITING:
            await at_head.wait()

    def leave_last(self) -> None:
        queue, request = self._positions.pop()
        queue.release(request)

    def leave_all(self) -> None:
        while self._positions:
            self.leave_last()


class SharedLimits:
    """The `CallLimits` of all the processes that share a Redis. Keep `run` running while in use."""

    def __init__(self, sidecar: "RedisSidecar", limits: Limits, slots: Slots) -> None:
        self._sidecar = sidecar
        self._limits = limits
        self._slots = slots
        self._local = LocalLimits(slots)
        self._process = secrets.token_hex(8)
        self._leases = count()
        self._granted: set[SharedPermit] = set()
        self._queues: WeakValueDictionary[Hashable, FairSemaphore] = WeakValueDictionary()

    async def run(self) -> None:
        """Renew the leases of calls in flight, which also restores them if Redis was flushed."""
        while True:
            await anyio.sleep(_RENEW_INTERVAL)
            for permit in self._granted:
                permit.renew()

    @asynccontextmanager
    async def acquire(
        self,
        model: Limited,
        tokens: int,
        tenant: str,
        user: str,
        priority: Priority,
        *,
        can_fall_back: bool = False,
    ) -> AsyncIterator[Permit]:
        """Wait for a permit from Redis, and then for a slot. See `CallLimits.acquire`."""
        limits, endpoint = self._limits, model.endpoint
        endpoint_name = self._name(endpoint.base_url, endpoint.model, endpoint.credential)
        permit = SharedPermit(
            self._sidecar,
            f"{self._process}.{next(self._leases)}",
            _Budget(self._name(tenant), limit_of(limits, tenant)),
            _Budget(endpoint_name, model.rate_limit or _NO_LIMIT),
            tokens,
            can_fall_back,
        )
        waiter = _Waiter(tenant, user, priority)
        try:
            await self._wait_for_permit(permit, waiter)
            self._granted.add(permit)
            async with self._local.acquire(model, tokens, tenant, user, priority) as slot:
                await checkpoint_if_cancelled()
                waiter.leave_all()
                yield _PermitAndSlot(permit, slot)
        except ModelError as error:
            permit.record_error(error)
            raise
        finally:
            self._granted.discard(permit)
            waiter.leave_all()
            permit.release()

    async def _wait_for_permit(self, permit: SharedPermit, waiter: _Waiter) -> None:
        idle = waiter.priority is Priority.IDLE
        endpoint_key = permit.endpoint.name
        needs_tenant_queue = idle or has_caps(permit.tenant.limit)
        tenant_key = (endpoint_key, waiter.tenant, idle) if needs_tenant_queue else None
        # A tenant's queue lets two calls through, so that one is always waiting in the endpoint's
        # queue, which is where the tenant's weight counts.
        tenant_capacity = 1 if idle else 2

        # While nobody waits here, calls ask Redis side by side, and share its round trips.
        if endpoint_key not in self._queues and tenant_key not in self._queues:
            wait, _ = await permit.take("")
            if not wait:
                if self._blocks_endpoint(permit, waiter):
                    waiter.join(self._queue(endpoint_key, 1))
                elif tenant_key:
                    waiter.join(self._queue(tenant_key, tenant_capacity))
                return

        if tenant_key:
            await waiter.reach_head(self._queue(tenant_key, tenant_capacity))
        while True:
            await waiter.reach_head(self._queue(endpoint_key, 1))
            wait, tenant_is_cause = await permit.take(self._process)
            while wait and not tenant_is_cause:
                await anyio.sleep(wait)
                wait, tenant_is_cause = await permit.take(self._process)
            if wait or not self._blocks_endpoint(permit, waiter):
                waiter.leave_last()
            if not wait:
                return
            await anyio.sleep(wait)

    def _blocks_endpoint(self, permit: SharedPermit, waiter: _Waiter) -> bool:
        """Whether a call with a permit stays in the endpoint's queue until it has its slot.

        It does not if the pool may hold it back while others could start: if it has idle priority,
        or its tenant is over a limit here. The pool can have counted more than Redis has, after a
        flush or during an outage.
        """
        return (
            has_caps(permit.endpoint.limit)
            and waiter.priority is not Priority.IDLE
            and not self._slots.is_tenant_limited(waiter.tenant)
        )

    def _queue(self, key: Hashable, capacity: int) -> FairSemaphore:
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = FairSemaphore(capacity, self._limits)
        return queue

    def _name(self, *parts: str) -> str:
        # The name is hashed, since a base URL can hold a password.
        return f"{self._sidecar.namespace}:{hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"
