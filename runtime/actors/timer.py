"""Put a schedule's ticks in a mailbox."""

from collections.abc import Callable

import anyio

from runtime.actors.home import Home
from runtime.actors.mailbox import Letter, Mailbox
from runtime.actors.schedules import Cron, Once, Schedule

# The loop's clock misses a suspend or a step of the wall clock, so cron looks this often.
LOOK_AT_WALL_CLOCK = 60.0


class Timer:
    """What `after`, `every` and `cron` give."""

    def __init__(
        self,
        home: Home,
        mailbox: Mailbox,
        schedule: Schedule,
        message: object,
        forget: Callable[["Timer"], object],
    ) -> None:
        self._home = home
        self._mailbox = mailbox
        self._schedule = schedule
        self._message = message
        self._forget = forget
        self._now = home.clock if isinstance(schedule, Cron) else anyio.current_time
        self._set_at = self._now()
        self._scope = anyio.CancelScope()
        self._tick: Letter | None = None
        self._over = False

    def cancel(self) -> None:
        """Deliver no more ticks, not even one that is in the mailbox. Any thread may call it."""
        if not self._over:
            self._home.on_loop(self._end)

    def _end(self) -> None:
        self._over = True
        self._scope.cancel()
        self._forget(self)
        if self._tick is not None:
            self._mailbox.withdraw(self._tick)

    async def _run(self) -> None:
        with self._scope:
            due = self._set_at
            while not self._over:
                due = await self._wait_for_next(due)
                await self._deliver()
                if isinstance(self._schedule, Once):
                    self._end()

    async def _wait_for_next(self, last: float) -> float:
        """Sleep until the next tick, and give the time at which it was due."""
        due = self._schedule.next_due(last, self._now())
        if not isinstance(self._schedule, Cron):
            await anyio.sleep_until(due)
            return due
        while (now := self._now()) < due:
            due = self._schedule.next_due(last, now)  # Earlier, if the clock was corrected.
            await anyio.sleep(min(due - now, LOOK_AT_WALL_CLOCK))
        return due

    async def _deliver(self) -> None:
        """Wait until the tick has been handled, so that ticks neither overlap nor pile up."""
        if not self._over:  # `cancel` may have come between the wake-up and this step.
            self._tick = Letter(self._message)
            self._mailbox.post(self._tick)
            await self._tick.settled.wait()
            self._tick = None
