"""Say that this process lives, and release the turns of processes that do not.

A process is alive, silent, or forgotten. It records a beat every two seconds, on the database's
clock. One that has been silent for ten is forgotten by the first peer that notices, and each of
its claims is then released by an ordinary write.

Invariants:

- Nothing here is needed for safety. Forgetting a live process loses its open turns, but its
  writes are fenced by their claims, so it stores nothing late.
- A process forgets others only after ten seconds of its own unbroken beats. Otherwise the first
  process back after an outage of the database would take all the others for dead.
- A beat never waits for a commit, which can wait a long time for a paused peer's locks.

Races:

- Several peers can release the same claim. The first does it, and the others find it gone.
- A process that was only paused can come back after it was forgotten. It sees the gap in its own
  beats, and has the `Reconciler` find out which turns it has lost.
"""

import logging

import anyio

from runtime.errors import StorageError
from runtime.sessions.reconciler import Reconciler, releases
from runtime.sessions.services import Services
from runtime.storage.base import Storage

logger = logging.getLogger("runtime")

BEAT_INTERVAL = 2.0
# A longer gap between our own beats means that we were paused, or that storage was down.
MAX_GAP = 5.0
SILENCE = 10.0


class BeatStreak:
    """This process's own unbroken beats."""

    def __init__(self, at: float) -> None:
        self._first = self._last = at

    def extend(self, at: float) -> bool:
        """Count a beat. Return whether the streak held."""
        held = 0 <= at - self._last <= MAX_GAP
        self._last = at
        if not held:
            self._first = at
        return held

    @property
    def can_expire_peers(self) -> bool:
        return self._last - self._first >= SILENCE


async def keep_beating(services: Services, reconciler: Reconciler, first_beat: float) -> None:
    storage, streak = services.storage, BeatStreak(first_beat)
    last_release = None
    while True:
        await anyio.sleep(BEAT_INTERVAL)
        try:
            beat = await storage.beat(services.process, SILENCE)
            services.peers.update(beat)
            at = beat.at
            if not streak.extend(at):
                # Others may have forgotten us, and thrown our notices away.
                reconciler.schedule_reconcile()
            if streak.can_expire_peers and (last_release is None or last_release.is_settled):
                for write in releases(await storage.claims_of_silent(at)):
                    last_release = services.submit(write)
            reconciler.repeat_if_due()
        except StorageError as error:
            logger.warning("The heartbeat failed: %s", error)


async def retire(storage: Storage, process: int) -> None:
    """Leave no claim for others to wait on. By now the process's commits have stopped."""
    try:
        if claims := await storage.claims_of(process):
            await storage.commit(process, releases(claims))
        await storage.retire(process)
    except StorageError as error:
        logger.warning("Other processes will have to notice that this one closed: %s", error)
