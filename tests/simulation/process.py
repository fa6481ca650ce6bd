"""One runtime, from its opening to its close or its crash."""

from contextlib import suppress

import trio

from runtime import Limits, StorageError, open_runtime
from tests.simulation.link import Link
from tests.simulation.model import current_process, make_agent


class Process:
    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.runtime = None
        self.leave = trio.Event()
        self.pause_ends = 0
        self._body = trio.CancelScope()

    @property
    def is_up(self):
        return not (self.leave.is_set() or self._body.cancel_called)

    def crash(self):
        """From now on it reaches nothing. Its tasks unwind only to free the memory."""
        self._body.cancel()

    async def is_alive(self):
        """Asked at each contact with the outside, which is where a pause holds the process."""
        if trio.current_time() < self.pause_ends:
            await trio.sleep_until(self.pause_ends)
        return not self._body.cancel_called

    async def run(self, window, summaries):
        world, choice = self.world, self.world.random.choice
        current_process.set(self)
        limits = Limits(
            max_sessions=choice((1, 2, 2, 100)),
            max_concurrency=choice((1, 2, 100)),
            max_pending_per_session=choice((3, 32)),
            shutdown_grace=choice((0, 0.5, 10)),
        )
        agent = make_agent(self, window, summaries)
        with self._body, suppress(StorageError):
            async with open_runtime(agent, storage=Link(world, self), limits=limits) as runtime:
                self.runtime = runtime
                world.processes.append(self)
                try:
                    if not world.over:
                        await self.leave.wait()
                finally:
                    world.processes.remove(self)
                    world.tally["eviction"] += runtime.statistics().registry.evictions
