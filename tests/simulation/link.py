"""One process's connection to the shared storage."""

import inspect
from functools import partial

import trio

from runtime import StorageError
from runtime.storage.base import RolledBackError, Storage
from runtime.storage.resume_writes import Adopt, Suspend
from runtime.storage.session_writes import Delete
from runtime.storage.writes import Release, RequestCancel
from runtime.values.messages import TurnStatus
from tests.simulation.callers import review


@Storage.register
class Link:
    """Passes on every method of the storage, with delays and failures before and after it."""

    def __init__(self, world, process):
        self._world = world
        self._process = process

    def __getattr__(self, name):
        found = getattr(self._world.storage, name)
        return partial(self._call, found) if inspect.iscoroutinefunction(found) else found

    async def aclose(self):
        """The storage outlives each process."""

    async def wait_for_notice(self, process):
        """By its contract it cannot fail."""
        await self._world.storage.wait_for_notice(process)

    async def beat(self, process, *args, **kwargs):
        storage = self._world.storage
        storage.processes[process] = self._process
        beat = await self._call(storage.beat, process, *args, **kwargs)
        self._process.sees_format_1 = beat.oldest_version == 1
        return beat

    def _failure(self, message, kind=StorageError):
        self._process.note_mishap()
        return kind(message)

    async def _travel(self):
        world = self._world
        if world.happens("slow storage", 0.04):
            await world.dawdle(0.1, 0.1, 0.5, 2)
        if not await self._process.is_alive() or trio.current_time() < world.outage_ends:
            raise self._failure("The database cannot be reached.")

    async def _call(self, method, *args, **kwargs):
        await self._travel()
        result = await method(*args, **kwargs)
        await self._travel()
        if self._world.happens("failed read", 0.01):
            raise self._failure("The answer was lost.")
        return result

    async def commit(self, process, writes):
        world, sent = self._world, self._world.tick()
        world.maybe_strike(self._process)
        await self._travel()
        if world.happens("failed commit", 0.02):
            kind = world.random.choice((StorageError, RolledBackError))
            raise self._failure("The commit failed.", kind)
        # These are rare, and end others' turns, so they get more than their share.
        drastic = any(isinstance(write, Delete | RequestCancel) for write in writes)
        if world.happens("late commit", 0.015) or (drastic and world.happens("late end", 0.2)):
            world.tasks.start_soon(self._land_late, process, writes, sent)
            raise self._failure("The connection was lost with the commit on its way.")
        outcomes = await self._land(process, writes, sent)
        world.maybe_strike(self._process)
        await self._travel()
        if world.happens("uncertain commit", 0.02):
            raise self._failure("The connection was lost after the commit.")
        for write, outcome in zip(writes, outcomes, strict=True):
            if isinstance(write, Adopt) and outcome.result and self._process.resume:
                world.records.adopted.append((self._process.name, write.key, write.seen.number))
        return outcomes

    try_commit = commit

    async def _land(self, process, writes, sent):
        world = self._world
        outcomes = await world.storage.commit(process, writes)
        for write, outcome in zip(writes, outcomes, strict=True):
            world.note(type(write).__name__, self._process.name, write, outcome.result)
            world.storage.watch_attempts(write.key, outcome, process, sent)
            turn = outcome.result
            if isinstance(write, Release) and turn:
                world.records.released.append((write.key, turn.number))
            if isinstance(write, Suspend) and turn and turn.status is TurnStatus.WAITING:
                world.tasks.start_soon(review, world, write.key)
        return outcomes

    async def _land_late(self, process, writes, sent):
        self._world.in_flight += 1
        await self._world.dawdle(0.1, 1, 3)
        await self._land(process, writes, sent)
        self._world.in_flight -= 1
