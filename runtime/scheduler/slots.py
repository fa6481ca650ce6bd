"""The scheduler on an event loop: its clock, its timer, and waiting for a grant."""

from collections.abc import Callable
from math import inf
from types import TracebackType
from typing import Self

import anyio

from runtime.errors import ErrorKind, InvalidInputError, ModelError
from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.scheduler import Scheduler
from runtime.scheduler.statistics import PoolStatistics
from runtime.values.limits import Limits, Priority, RateLimit
from runtime.values.model import Completion, Endpoint

_Claim = tuple[str, str, Priority, Endpoint | None, RateLimit | None, int]


class Slots:
    """Hands out `max_concurrency` slots. Use it on one event loop, with `run` running."""

    def __init__(self, limits: Limits) -> None:
        self._scheduler = Scheduler(limits)
        self._alarm: anyio.CancelScope | None = None
        self._wake_at = inf
        self._granting = False

    async def run(self) -> None:
        """Start work as its rate limits allow, until cancelled."""
        try:
            while True:
                with anyio.CancelScope(deadline=self._wake_at) as self._alarm:
                    await anyio.sleep_forever()
                self._alarm = None
                self._grant(anyio.current_time())
        finally:
            self._alarm = None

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
        """Return a slot for `async with`, which waits its turn and releases it afterwards.

        Work with an `endpoint` is a model call, to which rate limits apply. `tokens` is its
        estimated size. Entering does not yield to the event loop when there is no need to wait.
        """
        if not isinstance(priority, Priority):
            priority = to_priority(priority)
        _check_tokens(tokens)
        return Slot(self, (tenant, user, priority, endpoint, rate_limit, tokens))

    def holds_back(self, tenant: str) -> bool:
        return self._scheduler.holds_back(tenant, anyio.current_time())

    def statistics(self) -> PoolStatistics:
        return self._scheduler.statistics()

    def _grant(self, now: float) -> None:
        # A callback may ask or release. This loop sees to that too, so the stack stays flat.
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
                if self._alarm is not None:
                    self._alarm.deadline = wake_at


class Slot:
    """One claim on a slot. Use `async with`, or `request` and `release` to wait with no task."""

    __slots__ = ("_claim", "_request", "_slots")

    def __init__(self, slots: Slots, claim: _Claim) -> None:
        self._slots = slots
        self._claim = claim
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
        """Give the slot back, or stop waiting for it. Releasing it again does nothing."""
        if self._request is not None:
            now = anyio.current_time()
            self._request.on_grant = None
            self._slots._scheduler.end(self._request, now, succeeded=succeeded)
            self._slots._grant(now)

    def used(self, tokens: int) -> None:
        """Correct the estimate by the usage that the server reported."""
        _check_tokens(tokens)
        now = anyio.current_time()
        self._slots._scheduler.used(self._held(), tokens, now)
        self._slots._grant(now)

    def throttled(self, retry_after: float | None) -> None:
        """Report a 429. The endpoint pauses for `retry_after` seconds, and at most for 120."""
        if retry_after is not None and not retry_after >= 0:
            retry_after = None  # A server's nonsense is no hint.
        now = anyio.current_time()
        self._slots._scheduler.throttled(self._held(), retry_after, now)
        self._slots._grant(now)

    def _ask(self, now: float) -> SlotRequest:
        if self._request is not None:
            raise RuntimeError("A slot is used once. Call hold() again for another.")
        self._request = self._slots._scheduler.ask(now, *self._claim)
        return self._request

    def _held(self) -> SlotRequest:
        if self._request is None or self._request.state is not RequestState.RUNNING:
            raise RuntimeError("The slot is not held. Report between its grant and its release.")
        return self._request


def to_priority(name: str) -> Priority:
    try:
        return Priority(name)
    except ValueError:
        raise InvalidInputError(
            f"{name!r} is no priority. Use one of: {', '.join(Priority)}."
        ) from None


def _check_tokens(tokens: int) -> None:
    if not isinstance(tokens, int) or tokens < 0:
        raise InvalidInputError(f"tokens must be a whole number, 0 or more, not {tokens!r}.")


def meter_answer(slot: Slot, completion: Completion) -> None:
    # A server that reports no usage leaves the estimate standing.
    if (used := completion.usage.input_tokens + completion.usage.output_tokens) > 0:
        slot.used(used)


def meter_error(slot: Slot, error: ModelError) -> None:
    if error.kind is ErrorKind.RATE_LIMIT and error.retryable:
        slot.throttled(error.retry_after)  # First, so the refund starts no call.
        slot.used(0)
