"""Say that this process lives, and end the turns that nobody runs any longer."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import anyio

from runtime.errors import StorageError
from runtime.storage.base import POLL_INTERVAL, Storage
from runtime.storage.writes import End, Inspect
from runtime.values.keys import SessionKey
from runtime.values.messages import TurnStatus
from runtime.values.records import Claim, now

if TYPE_CHECKING:
    from runtime.sessions.registry import SessionRegistry

logger = logging.getLogger("runtime")

BEAT_INTERVAL = 2.0
# A longer gap between our own beats means that we were paused, or that storage was down.
MAX_GAP = 5.0
SILENCE = 10.0
# A commit whose outcome we never heard can land late, so one look afterwards is not enough.
_BEATS_OF_DOUBT = 15


class Streak:
    """Our own unbroken beats. Without enough of them, an outage would make everyone look dead."""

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
    def may_judge(self) -> bool:
        return self._last - self._first >= SILENCE


class Heartbeat:
    def __init__(self, registry: "SessionRegistry", storage: Storage) -> None:
        self._registry = registry
        self._storage = storage
        self._wake = anyio.Event()
        self._in_doubt = False
        self._beats_of_doubt = 0

    def watch(self) -> None:
        """There are open turns, which other processes may change."""
        self._wake.set()

    def doubt(self) -> None:
        """Storage may no longer agree with what this process believes."""
        self._in_doubt = True
        self._beats_of_doubt = _BEATS_OF_DOUBT
        self._wake.set()

    async def run(self, first_beat: float) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll)
            await self._beat(Streak(first_beat))

    async def retire(self) -> None:
        """Leave no turn open for others to wait on. By now the registry takes no writes."""
        process = self._registry.process
        try:
            if claims := await self._storage.claims_of(process):
                await self._storage.commit(process, _interruptions(claims))
            await self._storage.retire(process)
        except StorageError as error:
            logger.warning("Other processes will have to notice that this one closed: %s", error)

    async def _beat(self, streak: Streak) -> None:
        judgement = None
        while True:
            await anyio.sleep(BEAT_INTERVAL)
            try:
                at = await self._storage.beat(self._registry.process)
                if not streak.extend(at):
                    # Others may have given us up, and thrown our notices away.
                    self.doubt()
                # Not awaited: a commit can wait long for a lock, and we must not fall silent.
                if streak.may_judge and (judgement is None or judgement.is_settled):
                    for write in _interruptions(await self._storage.claims_of_silent(at - SILENCE)):
                        judgement = self._registry.submit(write)
                if self._beats_of_doubt:
                    self._beats_of_doubt -= 1
                    # A late commit of our own leaves us no notice, so look at every session.
                    self._in_doubt = True
                    self._wake.set()
            except StorageError as error:
                logger.warning("The heartbeat failed: %s", error)

    async def _poll(self) -> None:
        registry = self._registry
        while True:
            if not registry.runs and not self._in_doubt:
                self._wake = anyio.Event()
                await self._wake.wait()
            if self._in_doubt:
                await anyio.sleep(POLL_INTERVAL)
            elif registry.relay is not None:
                await registry.relay.wait_for_notice(self._storage)
            else:
                await self._storage.wait_for_notice(registry.process)
            in_doubt, self._in_doubt = self._in_doubt, False
            try:
                changed = await self._storage.take_notices(registry.process)
                if in_doubt:
                    await self._interrupt_own_orphans()
                busy = registry.entries.busy
                await registry.submit_all(
                    Inspect(key) for key in busy if in_doubt or key in changed
                )
            except StorageError:
                # The heartbeat reports the outage.
                self.doubt()

    async def _interrupt_own_orphans(self) -> None:
        claims = await self._storage.claims_of(self._registry.process)
        orphans = (each for each in claims if each[1] not in self._registry.runs)
        await self._registry.submit_all(_interruptions(orphans))


def _interruptions(claims: Iterable[tuple[SessionKey, Claim]]) -> list[End]:
    return [End(key, claim, TurnStatus.INTERRUPTED, now()) for key, claim in claims]
