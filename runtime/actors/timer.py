"""Timers, which put a schedule's ticks in an actor's mailbox.

Each timer is one task. It sleeps until a tick is due, posts it, and waits until the actor has
handled it. So a timer has at most one tick outstanding, and ticks neither overlap nor pile up.
Cancelling a timer also withdraws a tick that the actor has not taken yet.

A `NamedTimer` shares its ticks with other processes. It holds a lease in storage while its tick is
handled, and storage records the last tick. Recording it before the tick is handled gives at most
once, and recording it afterwards (`durable`) gives at least once. If the timer is cancelled while
the actor handles its tick, its task lives on until `receive` ends, so that the lease is not
released early. A `ReminderTimer` does the same with the reminders that sessions have stored.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import anyio

from runtime.actors.mailbox import Envelope, Mailbox
from runtime.actors.schedules import Cron, Interval, NamedSchedule, Once, ReminderQueue, Schedule
from runtime.actors.supervisor_state import SupervisorState
from runtime.errors import ClosedError, InvalidInputError, StorageError

logger = logging.getLogger("runtime")

# The loop's clock does not notice when the machine sleeps or the wall clock is changed, so timers
# that follow the wall clock read it at least this often.
_WALL_CLOCK_POLL = 60.0
# How long a named timer waits after a storage error, or while another process has the lease.
_RETRY_DELAY = 1.0
# Any process can set a reminder, so storage is asked this often for those that are due.
_REMINDER_POLL = 1.0


class Timer:
    """A running schedule, from an `ActorRef`'s `after`, `every`, `cron` and `take_reminders`.

    A timer that an actor sets on itself ends with that instance. One that is set from outside
    survives restarts. All timers end when their actor stops.
    """

    def __init__(
        self,
        supervisor: SupervisorState,
        mailbox: Mailbox,
        schedule: Schedule,
        message: object,
        on_end: Callable[["Timer"], object],
    ) -> None:
        self._supervisor = supervisor
        self._mailbox = mailbox
        self._schedule = schedule
        self._message = message
        self._on_end = on_end
        self._now = supervisor.clock if isinstance(schedule, Cron) else anyio.current_time
        self._set_at = self._now()
        self._scope = anyio.CancelScope()
        self._tick: Envelope | None = None
        self._ended = False

    def cancel(self) -> None:
        """Deliver no more ticks, not even one that is already in the mailbox.

        A tick that is being handled finishes. Any thread may call this, any number of times.
        """
        if not self._ended:
            self._supervisor.call_on_loop(self._end)

    def _end(self) -> None:
        self._ended = True
        self._scope.cancel()
        self._on_end(self)
        if self._tick is not None:
            self._mailbox.withdraw(self._tick)

    async def _run(self) -> None:
        with self._scope:
            due = self._set_at
            while not self._ended:
                due = await self._wait_for_next(due)
                await self._deliver()
                if isinstance(self._schedule, Once):
                    self._end()

    async def _wait_for_next(self, last: float) -> float:
        """Sleep until the next tick, and return the time at which it was due."""
        due = self._schedule.next_due(last, self._now())
        if not isinstance(self._schedule, Cron):
            await anyio.sleep_until(due)
            return due
        while (now := self._now()) < due:
            due = self._schedule.next_due(last, now)  # The clock may have been set back.
            await anyio.sleep(min(due - now, _WALL_CLOCK_POLL))
        return due

    async def _deliver(self) -> None:
        """Post a tick, and wait until it has been handled."""
        if not self._ended:  # `cancel` may have come between the wake-up and this call.
            self._tick = Envelope(self._message)
            self._mailbox.post(self._tick)
            await self._tick.settled.wait()
            self._tick = None


class _LeasedTimer(Timer, ABC):
    """A timer that holds a lease in storage while its tick is handled."""

    # What the log calls it.
    _label: str

    @abstractmethod
    async def _next_tick(self) -> None: ...

    async def _run(self) -> None:
        failing = False
        with self._scope:
            while not self._ended:
                try:
                    await self._next_tick()
                    failing = False
                except StorageError as error:
                    if not failing:
                        logger.warning("%r waits for storage: %s", self._label, error)
                    failing = True
                    await anyio.sleep(_RETRY_DELAY)

    async def _deliver_to_completion(self, message: object) -> Exception | None:
        """Deliver a tick, and return its error: `ClosedError` if it was cut short or not posted."""
        if self._ended:
            return ClosedError("The timer has ended.")
        self._tick = tick = Envelope(message)
        self._mailbox.post(tick)
        await tick.settled.wait()
        self._tick = None
        return tick.error

    def _end(self) -> None:
        tick = self._tick
        if tick is not None and (tick.settled.is_set() or not self._mailbox.holds(tick)):
            # The actor has taken the tick, so keep the lease until it has been handled.
            self._ended = True
            self._on_end(self)
        else:
            super()._end()


class NamedTimer(_LeasedTimer):
    """A timer whose ticks each go to one of the processes that use its name."""

    def __init__(
        self,
        supervisor: SupervisorState,
        mailbox: Mailbox,
        named: NamedSchedule,
        message: object,
        on_end: Callable[[Timer], object],
    ) -> None:
        if supervisor.leases is None:
            raise InvalidInputError(
                "A named schedule needs storage. Spawn its actor from `rt.actors`, "
                "or leave out `name`."
            )
        super().__init__(supervisor, mailbox, named.schedule, message, on_end)
        self._leases = supervisor.leases
        self._label = self._lease_name = f"schedule:{named.name}"
        self._shared = named.schedule
        self._durable = named.durable
        self._now = supervisor.clock
        self._set_at = self._done = self._now()

    async def _next_tick(self) -> None:
        await (self._tick_at_least_once() if self._durable else self._tick_at_most_once())

    async def _tick_at_most_once(self) -> None:
        """Record the tick before it is handled, so that it is never handled twice."""
        due = self._schedule.next_due(self._done, self._done)
        await self._sleep_until(due)
        # If several ticks were missed, deliver only the latest. Every process picks the same one.
        due = self._shared.latest(due, self._now())
        async with self._leases.hold(self._lease_name, due) as lease:
            if lease is not None:
                await self._deliver_to_completion(self._message)
        self._done = max(due, self._now())

    async def _tick_at_least_once(self) -> None:
        """Record the tick after it is handled, so that it is never lost."""
        last = await self._leases.last_tick(self._lease_name)
        due = self._set_at if last is None else self._schedule.next_due(last, last)
        await self._sleep_until(due)
        async with self._leases.hold(self._lease_name) as lease:
            if lease is not None and await self._leases.last_tick(self._lease_name) == last:
                if last is None:  # A new name has missed nothing. Its ticks count from here.
                    lease.done_through = due
                else:
                    error = await self._deliver_to_completion(self._message)
                    if not (self._ended and isinstance(error, ClosedError)):
                        lease.done_through = max(due, self._now())
        if lease is None:
            await anyio.sleep(_RETRY_DELAY)

    async def _sleep_until(self, due: float) -> None:
        while (left := due - self._now()) > 0:  # noqa: ASYNC110
            await anyio.sleep(min(left, _WALL_CLOCK_POLL))


class ReminderTimer(_LeasedTimer):
    """A timer whose ticks are the stored reminders of one queue."""

    def __init__(
        self,
        supervisor: SupervisorState,
        mailbox: Mailbox,
        queue: ReminderQueue,
        on_end: Callable[[Timer], object],
    ) -> None:
        if supervisor.reminders is None:
            raise InvalidInputError("Reminders need storage. Spawn their actor from `rt.actors`.")
        super().__init__(supervisor, mailbox, Interval(_REMINDER_POLL), None, on_end)
        self._reminders = supervisor.reminders
        self._queue = queue.name
        self._label = f"reminders:{queue.name}"

    async def _next_tick(self) -> None:
        with suppress(ClosedError):
            if await self._reminders.fire(self._queue, self._deliver_to_completion):
                return  # More may be due.
        if not self._ended:
            await self._wait_for_next(self._now())
