"""A timer whose ticks are shared between processes."""

import logging
from collections.abc import Callable

import anyio

from runtime.actors.home import Home
from runtime.actors.mailbox import Letter, Mailbox
from runtime.actors.schedules import Named
from runtime.actors.timer import LOOK_AT_WALL_CLOCK, Timer
from runtime.errors import ClosedError, InvalidInputError, StorageError

logger = logging.getLogger("runtime")

_RETRY = 1.0


class NamedTimer(Timer):
    def __init__(
        self,
        home: Home,
        mailbox: Mailbox,
        named: Named,
        message: object,
        forget: Callable[[Timer], object],
    ) -> None:
        if home.leases is None:
            raise InvalidInputError(
                "A named schedule needs storage. Spawn its actor from `rt.actors`, "
                "or leave out `name`."
            )
        super().__init__(home, mailbox, named.schedule, message, forget)
        self._leases = home.leases
        self._lease_name = f"schedule:{named.name}"
        self._shared = named.schedule
        self._durable = named.durable
        self._now = home.clock
        self._set_at = self._done = self._now()

    async def _run(self) -> None:
        step = self._step_durably if self._durable else self._step
        failing = False
        with self._scope:
            while not self._over:
                try:
                    await step()
                    failing = False
                except StorageError as error:
                    if not failing:
                        logger.warning("%r waits for storage: %s", self._lease_name, error)
                    failing = True
                    await anyio.sleep(_RETRY)

    async def _step(self) -> None:
        """Record the tick before it is handled, so that it is never handled twice."""
        due = self._schedule.next_due(self._done, self._done)
        await self._sleep_until(due)
        # After an outage or a suspend, one tick stands for all, and every process picks the same.
        due = self._shared.latest(due, self._now())
        async with self._leases.hold(self._lease_name, due) as lease:
            if lease is not None:
                await self._handle()
        self._done = max(due, self._now())

    async def _step_durably(self) -> None:
        """Record the tick after it is handled, so that it is never lost."""
        last = await self._leases.last_tick(self._lease_name)
        due = self._set_at if last is None else self._schedule.next_due(last, last)
        await self._sleep_until(due)
        async with self._leases.hold(self._lease_name) as lease:
            if lease is not None and await self._leases.last_tick(self._lease_name) == last:
                if last is None:  # A new name has missed nothing. Its ticks count from here.
                    lease.done_through = due
                elif await self._handle():
                    lease.done_through = max(due, self._now())
        if lease is None:
            await anyio.sleep(_RETRY)

    async def _sleep_until(self, due: float) -> None:
        while (left := due - self._now()) > 0:  # noqa: ASYNC110
            await anyio.sleep(min(left, LOOK_AT_WALL_CLOCK))

    async def _handle(self) -> bool:
        """Deliver a tick. Give False if it was taken back, or was cut short by a stop."""
        if self._over:
            return False
        self._tick = tick = Letter(self._message)
        self._mailbox.post(tick)
        await tick.settled.wait()
        self._tick = None
        return not (self._over and isinstance(tick.error, ClosedError))

    def _end(self) -> None:
        tick = self._tick
        if tick is not None and (tick.settled.is_set() or not self._mailbox.holds(tick)):
            # The actor has begun on it, so the lease is kept until it has done.
            self._over = True
            self._forget(self)
        else:
            super()._end()
