"""One runtime, from its opening to its close or its crash."""

from contextlib import suppress

import trio

from runtime import Limits, Resume, StorageError, open_runtime
from tests.simulation.callers import deliver
from tests.simulation.link import Link
from tests.simulation.model import current_process, make_agent
from tests.simulation.records import Mishap


class Process:
    """One of format 1 runs today's code, but beats as version 1 and uses no newer feature."""

    def __init__(self, world, name, resume_name=None, is_format_1=False):
        self.world = world
        self.name = name
        self.is_format_1 = is_format_1
        # Whether the last beat that it heard back from showed a process of format 1.
        self.sees_format_1 = False
        self.agent = make_agent(self)
        self.runtime = None
        self.resume = resume_name and Resume(
            resume_name,
            context=self._rebuild_context if world.setup.rebuilds_contexts else None,
            on_resume=self._on_resume,
            max_attempts=world.records.max_attempts,
        )
        self.leave = trio.Event()
        self.pause_ends = 0
        self._body = trio.CancelScope()

    @property
    def has_crashed(self):
        return self._body.cancel_called

    @property
    def is_up(self):
        return not (self.leave.is_set() or self.has_crashed)

    def crash(self):
        """From now on it reaches nothing. Its tasks unwind only to free the memory."""
        self.note_mishap()
        self._body.cancel()

    def note_mishap(self, until=None):
        if not self.has_crashed:
            now = self.world.tick()
            self.world.records.mishaps.append(Mishap(self.name, now, until or now))

    async def is_alive(self):
        """Asked at each contact with the outside, which is where a pause holds the process."""
        if trio.current_time() < self.pause_ends:
            await trio.sleep_until(self.pause_ends)
        return not self.has_crashed

    async def _rebuild_context(self, key, metadata):
        await self.world.dawdle(0, 0, 0.1)
        return metadata.get("context")

    async def _on_resume(self, key, turn):
        self.world.records.announced.append((self.name, key, turn.number))
        await deliver(self.world, key, turn)

    async def run(self):
        world, choice = self.world, self.world.random.choice
        current_process.set(self)
        limits = Limits(
            max_sessions=choice((1, 2, 2, 100)),
            max_concurrency=choice((1, 2, 100)),
            max_pending=choice((3, 1000, 1000, 1000)),
            max_pending_per_session=choice((3, 32)),
            max_silence=10 if self.is_format_1 else choice((6, 10, 10, 10)),
            shutdown_grace=choice((0, 0.5, 10)),
        )
        options = {"storage": Link(world, self), "limits": limits, "resume": self.resume or False}
        with self._body, suppress(StorageError):
            async with open_runtime(self.agent, **options) as runtime:
                self.runtime = runtime
                world.processes.append(self)
                try:
                    if not world.over:
                        await self.leave.wait()
                finally:
                    world.processes.remove(self)
                    world.tally["eviction"] += runtime.statistics().registry.evictions
        if self.runtime:
            totals = self.runtime.statistics().registry
            for name in ("adopted", "handed_over", "given_up", "waited", "expired"):
                world.tally[name] += getattr(totals, name)
