"""What a supervisor shares with its actors: the loop, task group, clock, leases and counters."""

import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from typing import Any, Protocol, TypeVar

from anyio import from_thread
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

from runtime.errors import WrongThreadError
from runtime.values.reminders import Reminder

T = TypeVar("T")

# It returns when the reminder has been handled, with the exception if there was one.
DeliverReminder = Callable[[Reminder], Awaitable[Exception | None]]


class ScheduleLease(Protocol):
    """The right to handle a named schedule's ticks, which one process has at a time."""

    done_through: float | None
    """If the holder sets this, it is stored as the last tick before the lease is released."""


class ScheduleLeases(Protocol):
    """What named schedules need from storage. Ticks are Unix times.

    Either method may raise `StorageError`.
    """

    def hold(
        self, name: str, tick: float | None = None
    ) -> AbstractAsyncContextManager[ScheduleLease | None]:
        """Hold the lease for an `async with`, and store `tick` as the last tick if it is given.

        Yield None if someone else holds it, or if `tick` is not later than the stored one.
        """

    async def last_tick(self, name: str) -> float | None:
        """Return the stored last tick, or None if the name has none."""


class ReminderSource(Protocol):
    """What `ActorRef.take_reminders` needs from storage."""

    async def fire(self, queue: str, deliver: DeliverReminder) -> bool:
        """Deliver some of the queue's due reminders, and return whether there were any.

        It may raise `StorageError`, or the `ClosedError` that a delivery gave.
        """


class SupervisorState:
    """Built on the loop's thread, when the supervisor opens."""

    def __init__(
        self,
        tasks: TaskGroup,
        grace: float,
        clock: Callable[[], float],
        leases: ScheduleLeases | None,
        reminders: ReminderSource | None,
    ) -> None:
        self.reminders = reminders
        self.leases = leases
        self.grace = grace
        self.clock = clock
        self.handled = self.crashes = self.restarts = self.given_up = 0
        self._tasks = tasks
        self._context = copy_context()
        self._thread = threading.get_ident()
        self._token = current_token()

    def start_task(self, run: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        """Start a task that sees the supervisor's context variables, and not the caller's."""
        self._context.copy().run(lambda: self._tasks.start_soon(run, name=name))

    def call_on_loop(self, function: Callable[[], T]) -> T:
        """Call `function` on the loop's thread and return its result. Any thread may call this."""
        if threading.get_ident() == self._thread:
            return function()
        return from_thread.run_sync(function, token=self._token)

    def check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise WrongThreadError(
                "Actors belong to the thread that opened their supervisor. "
                "From another thread, call them through a portal such as `rt.portal`."
            )
