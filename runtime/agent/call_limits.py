"""The one interface through which a model call gets its slot and its rate limits.

`LocalLimits` counts the calls of this process. `SharedLimits`, in shared_limits.py, also counts
those of other processes.
"""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from runtime.scheduler.slots import Slot, Slots
from runtime.values.limits import Priority, RateLimit
from runtime.values.model import Completion, Endpoint


class Limited(Protocol):
    """What the limits need to know of a model."""

    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def rate_limit(self) -> RateLimit | None: ...


class Permit(Protocol):
    """Permission to make one attempt at a model call."""

    def record_completion(self, completion: Completion) -> None:
        """Charge the call for its reported usage, in place of the estimate."""


class CallLimits(Protocol):
    """Decides when a model call may start."""

    def acquire(
        self,
        model: Limited,
        tokens: int,
        tenant: str,
        user: str,
        priority: Priority,
        *,
        can_fall_back: bool = False,
    ) -> AbstractAsyncContextManager[Permit]:
        """Wait for a slot and for room under every limit, and hold them during an `async with`.

        `tokens` is the call's estimated size. A 429 that leaves the block pauses the endpoint. A
        call that `can_fall_back` does not wait out a pause that another process caused, since it
        does better to get a 429 of its own and move on to its next model.
        """


class LocalLimits:
    """The `CallLimits` of one process, which are those of its pool's scheduler."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    def acquire(
        self,
        model: Limited,
        tokens: int,
        tenant: str,
        user: str,
        priority: Priority,
        *,
        can_fall_back: bool = False,
    ) -> Slot:
        """Return a slot of the pool, for `async with`. See `CallLimits.acquire`."""
        return self._slots.hold(
            tenant=tenant,
            user=user,
            priority=priority,
            endpoint=model.endpoint,
            rate_limit=model.rate_limit,
            tokens=tokens,
        )
