"""Runs the scheduler on an event loop: gives it the time, keeps its timer, and wakes its waiters.

Slots are granted inside whichever call changed something, such as a `release`. The task in
`Slots.run` is needed only for grants that time alone makes possible.
"""

from collections.abc import Callable
from math import inf
from types import TracebackType
from typing import Self

import anyio

from runtime.errors import InvalidInputError, ModelError
from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.plans import plans_of
from runtime.scheduler.rates import pauses_endpoint, used_tokens
from runtime.scheduler.scheduler import Scheduler
from runtime.scheduler.statistics import PoolStatistics
from runtime.values.limits import Limits, Priority, RateLimit
from runtime.values.model import Completion, Endpoint

_Arguments = tuple[str, str, Priority, Endpoint | None, RateLimit | None, int]


class Slots:
    """Hands out `max_concurrency` slots. Use it on one event loop, with `run` running."""

    def __init__(self, limits: Limits) -> None:
        self._scheduler = Scheduler(limits)
        self._timer: anyio.CancelScope | None = None
        self._wake_at = inf
        self._granting = False
        self._plans = plans_of(limits)
        if self._plans is not None:
            self._plans.subscribe(self._apply_plan)

    async def run(self) -> None:
        """Start waiting work when its rate limits open. Runs until it is cancelled."""
        try:
            while True:
                with anyio.CancelScope(deadline=self._wake_at) as self._timer:
                    await anyio.sleep_forever()
                self._timer = None
                self._grant(anyio.current_time())
        finally:
            self._timer = None

    def hold(
        self,
        *,
        tenant: str,
        user: str,
        priority: Priority = Priority.MEDIUM,
        endpoint: Endpoint | None = None,
        rate_limit: RateLimit | None = None,
        tokens: int = 0,
    ) -> "Slot":
        """Return a slot for `async with`, which waits for it and releases it afterwards.

        Work with an `endpoint` is a model call, to which rate limits apply. `tokens` is its
        estimated size. Entering does not yield to the event loop when there is no need to wait.
        """
        if not isinstance(priority, Priority):
            priority = to_priority(priority)
        _check_tokens(tokens)
        return Slot(self, (tenant, user, priority, endpoint, rate_limit, tokens))

    def is_tenant_limited(self, tenant: str) -> bool:
        """Whether the tenant's own limits would make a model call wait now."""
        return self._scheduler.is_tenant_limited(tenant, anyio.current_time())

    def statistics(self) -> PoolStatistics:
        """Return a snapshot of the counts."""
        return self._scheduler.statistics()

    def _apply_plan(self, tenant: str) -> None:
        now = anyio.current_time()
        self._scheduler.plan_changed(tenant, now)
        self._grant(now)

    def _grant(self, now: float) -> None:
        # A callback may itself ask for a slot or release one, which calls this again. The loop
        # below then handles that change too, so a long queue causes no deep recursion.
        if self._granting:
            return
        self._granting = True
        try:
            while request := self._scheduler.grant(now):
                on_grant, request.on_grant = request.on_grant, None
                assert on_grant is not None
                on_grant()
                now = anyio.current_time()
        finally:
            self._granting = False
            if (wake_at := self._scheduler.wake_at()) != self._wake_at:
                self._wake_at = wake_at
                if self._timer is not None:
                    self._timer.deadline = wake_at


class Slot:
    """One use of a slot. Use `async with`, or `request` and `release` to wait without a task.

    A `ModelError` that leaves the `async with` is passed to `record_error`.
    """

    __slots__ = ("_arguments", "_request", "_slots")

    def __init__(self, slots: Slots, arguments: _Arguments) -> None:
        self._slots = slots
        self._arguments = arguments
        self._request: SlotRequest | None = None

    async def __aenter__(self) -> Self:
        now = anyio.current_time()
        request = self._ask(now)
        if request.state is RequestState.WAITING:
            try:
                granted = anyio.Event()
                request.on_grant = granted.set
                self._slots._grant(now)
                await granted.wait()
            except BaseException:
                self.release()  # The grant may have come together with the cancellation.
                raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if isinstance(error, ModelError):
                self.record_error(error)
        finally:
            self.release(succeeded=kind is None)

    def request(self, on_grant: Callable[[Self], object]) -> None:
        """Call `on_grant` with this slot once it is held, which may be before this returns.

        It runs inside whichever call freed the slot, so it must be quick and must not raise.
        """
        now = anyio.current_time()
        request = self._ask(now)
        if request.state is RequestState.WAITING:
            request.on_grant = lambda: on_grant(self)
            self._slots._grant(now)
        else:
            on_grant(self)

    def release(self, *, succeeded: bool = False) -> None:
        """Give the slot back, or stop waiting for it. Releasing it again does nothing.

        `succeeded` lets an endpoint that was slowed by a 429 speed up again.
        """
        if self._request is not None:
            now = anyio.current_time()
            self._request.on_grant = None
            self._slots._scheduler.end(self._request, now, succeeded=succeeded)
            self._slots._grant(now)

    def record_completion(self, completion: Completion) -> None:
        """Charge a model call for its reported usage. With none reported, the estimate stands."""
        if (tokens := used_tokens(completion)) > 0:
            self.used(tokens)

    def record_error(self, error: ModelError) -> None:
        """If a model call got a 429, pause its endpoint and refund its tokens."""
        if pauses_endpoint(error):
            # Pause first. Otherwise the refund could start another call to the same endpoint.
            self.throttled(error.retry_after)
            self.used(0)

    def used(self, tokens: int) -> None:
        """Correct the estimate by the usage that the server reported."""
        _check_tokens(tokens)
        now = anyio.current_time()
        self._slots._scheduler.used(self._held(), tokens, now)
        self._slots._grant(now)

    def throttled(self, retry_after: float | None) -> None:
        """Report a 429. The endpoint pauses for `retry_after` seconds, and at most for 120."""
        if retry_after is not None and not retry_after >= 0:
            retry_after = None  # Ignore a value that is negative or NaN.
        now = anyio.current_time()
        self._slots._scheduler.throttled(self._held(), retry_after, now)
        self._slots._grant(now)

    def _ask(self, now: float) -> SlotRequest:
        if self._request is not None:
            raise RuntimeError("A slot is used once. Call hold() again for another.")
        if self._slots._plans is not None:
            self._slots._plans.refresh(self._arguments[0])
        self._request = self._slots._scheduler.ask(now, *self._arguments)
        return self._request

    def _held(self) -> SlotRequest:
        if self._request is None or self._request.state is not RequestState.RUNNING:
            raise RuntimeError("The slot is not held. Report between its grant and its release.")
        return self._request


def to_priority(name: str) -> Priority:
    """Return the priority with this name, or raise `InvalidInputError`."""
    try:
        return Priority(name)
    except ValueError:
        raise InvalidInputError(
            f"{name!r} is no priority. Use one of: {', '.join(Priority)}."
        ) from None


def _check_tokens(tokens: int) -> None:
    if not isinstance(tokens, int) or tokens < 0:
        raise InvalidInputError(f"tokens must be a whole number, 0 or more, not {tokens!r}.")
