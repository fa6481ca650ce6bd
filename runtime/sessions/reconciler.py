"""Bring this process's runs up to date with changes that it did not hear of by committing.

There are two kinds. Another process that changes a session leaves a *notice* for each process
with a claim in it. And a commit of our own can fail and still land, even much later, which leaves
no notice. In both cases the cure is an `Inspect`: a write that changes nothing, but whose outcome
reaches the runs in order with this process's other commits. A plain read could overtake those.
"""

from collections.abc import Iterable

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import StorageError
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.relay import Relay
from runtime.sessions.services import Services
from runtime.storage.base import POLL_INTERVAL
from runtime.storage.writes import Inspect, Release
from runtime.values.keys import SessionKey
from runtime.values.records import Claim, now

# A failed commit can land late, so every session is inspected again this many times, 2 s apart.
_REPEATS = 15


def releases(claims: Iterable[tuple[SessionKey, Claim]]) -> list[Release]:
    """The writes that take turns away from runs which no longer exist."""
    return [Release(key, claim, now()) for key, claim in claims]


class Reconciler:
    def __init__(self, services: Services, registry: SessionRegistry, relay: Relay | None) -> None:
        self._services = services
        self._registry = registry
        self._relay = relay
        self._inspect_all = False
        self._repeats_left = 0
        # Shared, so that either a new run or a failure ends the idle wait.
        self._wakeup: Wakeup = registry.run_started
        services.commits.subscribe_to_failures(self.schedule_reconcile)

    def schedule_reconcile(self) -> None:
        """Storage may no longer agree with what this process believes, in any session."""
        self._inspect_all = True
        self._repeats_left = _REPEATS
        self._wakeup.notify()

    def repeat_if_due(self) -> None:
        """The heartbeat calls this about every two seconds, after a beat that reached storage."""
        if self._repeats_left:
            self._repeats_left -= 1
            self._inspect_all = True
            self._wakeup.notify()

    async def run(self) -> None:
        services, storage = self._services, self._services.storage
        while True:
            if not self._registry.runs and not self._inspect_all:
                await self._wakeup.wait()
            if self._inspect_all:
                await anyio.sleep(POLL_INTERVAL)
            elif self._relay is not None:
                await self._relay.wait_for_notice(storage)
            else:
                await storage.wait_for_notice(services.process)
            inspect_all, self._inspect_all = self._inspect_all, False
            try:
                changed = await storage.take_notices(services.process)
                if inspect_all:
                    await self._release_claims_without_runs()
                # Not awaited, since one session's can be behind a bulk write. If a commit fails,
                # `schedule_reconcile` hears of it.
                for key in self._registry.busy_sessions():
                    if (inspect_all or key in changed) and not services.commits.will_read(key):
                        services.submit(Inspect(key))
            except StorageError:
                # The heartbeat reports the outage.
                self.schedule_reconcile()

    async def _release_claims_without_runs(self) -> None:
        claims = await self._services.storage.claims_of(self._services.process)
        orphans = (each for each in claims if each[1] not in self._registry.runs)
        await self._services.submit_all(releases(orphans))
