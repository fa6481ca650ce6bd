"""Bring this process's runs up to date with changes that it did not hear of by committing.

There are two kinds. Another process that changes a session leaves a *notice* for each process
with a claim in it. And a commit of our own can fail and still land, even much later, which leaves
no notice. In both cases the cure is an `Inspect`: a write that changes nothing, but whose outcome
reaches the runs in order with this process's other commits. A plain read could overtake those.
"""

from collections.abc import Iterable
from typing import Any

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import StorageError
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.relay import Relay
from runtime.sessions.services import Services
from runtime.storage.base import POLL_INTERVAL
from runtime.storage.group_commit import Receipt
from runtime.storage.writes import Inspect, Release
from runtime.values.keys import SessionKey
from runtime.values.records import Claim, now

# A failed commit can land late, so its sessions are inspected again this many times, 2 s apart.
_REPEATS = 15
# Past this many sessions with failures, as in an outage, all are inspected and none is remembered.
_MAX_FAILED = 10_000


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
        # The same two, for the sessions whose commits have failed.
        self._inspect_now: set[SessionKey] = set()
        self._repeats_of: dict[SessionKey, int] = {}
        self._releasing: dict[Claim, Receipt[Any]] = {}
        # Shared, so that either a new run or a failure ends the idle wait.
        self._wakeup: Wakeup = registry.run_started
        services.commits.subscribe_to_failures(self._note_failure)

    def _note_failure(self, key: SessionKey) -> None:
        if len(self._repeats_of) >= _MAX_FAILED:
            self._repeats_of.clear()
            self.schedule_reconcile()
        self._inspect_now.add(key)
        self._repeats_of[key] = _REPEATS
        self._wakeup.notify()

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
        self._inspect_now.update(self._repeats_of)
        self._repeats_of = {key: left - 1 for key, left in self._repeats_of.items() if left > 1}
        if self._is_due:
            self._wakeup.notify()

    @property
    def _is_due(self) -> bool:
        return self._inspect_all or bool(self._inspect_now)

    async def run(self) -> None:
        services, storage = self._services, self._services.storage
        while True:
            if not self._registry.runs and not self._is_due:
                await self._wakeup.wait()
            if self._is_due:
                await anyio.sleep(POLL_INTERVAL)
            elif self._relay is not None:
                await self._relay.wait_for_notice(storage)
            else:
                await storage.wait_for_notice(services.process)
            inspect_all, self._inspect_all = self._inspect_all, False
            failed, self._inspect_now = self._inspect_now, set()
            try:
                changed = await storage.take_notices(services.process) | failed
                if inspect_all or failed:
                    await self._release_claims_without_runs()
                # Not awaited, since one session's can be behind a bulk write. If a commit fails,
                # `_note_failure` hears of it.
                for key in self._registry.busy_sessions():
                    if (inspect_all or key in changed) and not services.commits.will_read(key):
                        services.submit(Inspect(key))
            except StorageError:
                # The heartbeat reports the outage.
                self.schedule_reconcile()

    async def _release_claims_without_runs(self) -> None:
        claims = await self._services.storage.claims_of(self._services.process)
        self._releasing = {
            claim: receipt for claim, receipt in self._releasing.items() if not receipt.is_settled
        }
        # Not awaited either, so that one session's trouble stays its own.
        for write in releases(each for each in claims if each[1] not in self._registry.runs):
            if write.claim not in self._releasing:
                self._releasing[write.claim] = self._services.submit(write)
