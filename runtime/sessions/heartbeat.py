"""Say that this process lives, and release the turns of processes that do not.

A process is alive, silent, or forgotten. It records beats on the database's clock, and declares
with each how long it may be silent. One that has been silent for longer is forgotten by the first
peer that notices, and each of its claims is then released by an ordinary write. Where storage can
prove that a process is dead, its claims are released without that wait, and it is retired.

Invariants:

- Nothing here is needed for safety. Forgetting a live process loses its open turns, but its
  writes are fenced by their claims, so it stores nothing late.
- A process forgets others only after its own beats have been unbroken for the longest silence that
  anyone has declared. Otherwise the first process back after an outage of the database would take
  all the others for dead.
- Everyone beats at the pace of the shortest silence that anyone has declared. At a slower one, an
  outage that silences that process could pass unseen between two of our beats.
- The pace is never slower than the default's. A process of format 1 can join at any moment, and it
  allows everyone ten seconds.
- On a database server a beat never waits for a commit, which can wait a long time for a paused
  peer's locks. SQLite has one writer at a time, so there it must.

Races:

- Several peers can release the same claim. The first does it, and the others find it gone.
- A process that was only paused can come back after it was forgotten. It sees the gap in its own
  beats, and has the `Reconciler` find out which turns it has lost.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from runtime.errors import StorageError
from runtime.sessions.reconciler import Reconciler, releases
from runtime.sessions.services import Services
from runtime.storage.base import DEFAULT_SILENCE, Beat, Storage

logger = logging.getLogger("runtime")

# How often a runtime with `resume` asks for dead processes, besides learning of them at each beat.
DEATH_CHECK_INTERVAL = 0.4
_BEATS_PER_SILENCE = 5
_REPEAT_INTERVAL = 2.0


class BeatStreak:
    """This process's own unbroken beats."""

    def __init__(self, first: Beat) -> None:
        self._began_at = first.at
        self._last = first

    @property
    def _pace(self) -> float:
        return min(self._last.shortest_silence, DEFAULT_SILENCE)

    @property
    def interval(self) -> float:
        """The seconds to wait before the next beat."""
        return self._pace / _BEATS_PER_SILENCE

    def extend(self, beat: Beat) -> bool:
        """Count a beat. Return whether the streak held."""
        gap, self._last = beat.at - self._last.at, beat
        # A longer gap means that we were paused, or that storage was down.
        held = 0 <= gap <= self._pace / 2
        if not held:
            self._began_at = beat.at
        return held

    @property
    def can_expire_peers(self) -> bool:
        return self._last.at - self._began_at >= self._last.longest_silence


class Heartbeat:
    def __init__(self, services: Services, reconciler: Reconciler, tasks: TaskGroup) -> None:
        self._services = services
        self._reconciler = reconciler
        self._tasks = tasks
        self._is_releasing_dead = False

    async def run(self, first_beat: Beat) -> None:
        services, storage = self._services, self._services.storage
        if services.resume and storage.detects_deaths:
            self._tasks.start_soon(self._watch_for_deaths)
        streak = BeatStreak(first_beat)
        last_release = None
        until_repeat = _REPEAT_INTERVAL
        while True:
            until_repeat -= streak.interval
            await anyio.sleep(streak.interval)
            try:
                beat = await storage.beat(services.process, services.limits.max_silence)
                services.peers.update(beat)
                if beat.dead:
                    self._tasks.start_soon(self.release_dead, beat.dead)
                if not streak.extend(beat):
                    # Others may have forgotten us, and thrown our notices away.
                    self._reconciler.schedule_reconcile()
                if streak.can_expire_peers and (last_release is None or last_release.is_settled):
                    for write in releases(await storage.claims_of_silent(beat.at)):
                        last_release = services.submit(write)
                if until_repeat <= 0:
                    until_repeat = _REPEAT_INTERVAL
                    self._reconciler.repeat_if_due()
            except StorageError as error:
                logger.warning("The heartbeat failed: %s", error)

    async def _watch_for_deaths(self) -> None:
        while True:
            await anyio.sleep(DEATH_CHECK_INTERVAL)
            with suppress(StorageError):  # The beats report an outage.
                await self.release_dead(await self._services.storage.dead_processes())

    async def release_dead(self, processes: Sequence[int]) -> None:
        """Each is retired last, so that it is found again if we fail or die before that."""
        if self._is_releasing_dead:
            return
        self._is_releasing_dead = True
        storage = self._services.storage
        try:
            for process in processes:
                await self._services.submit_all(releases(await storage.claims_of(process)))
                await storage.retire(process)
        except StorageError as error:
            logger.warning("The turns of a dead process could not be released yet: %s", error)
        finally:
            self._is_releasing_dead = False


async def retire(storage: Storage, process: int) -> None:
    """Leave no claim for others to wait on. By now the process's commits have stopped."""
    try:
        if claims := await storage.claims_of(process):
            await storage.commit(process, releases(claims))
        await storage.retire(process)
    except StorageError as error:
        logger.warning("Other processes will have to notice that this one closed: %s", error)
