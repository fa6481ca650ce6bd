"""Fire the reminders that are due. An actor's `ReminderTimer` asks for one page at a time.

A session's reminders are in its row, and storage keeps an index of when each session is next due.
A process takes a session's lease, reads the row, and removes each reminder only after it has been
handled. So no two live processes handle the same one, and one whose process dies fires again.
"""

import logging

import anyio

from runtime.actors.supervisor_state import DeliverReminder
from runtime.errors import ClosedError
from runtime.jobs.leases import Leases
from runtime.sessions.reminders import to_reminder
from runtime.storage.base import DamagedError, Storage
from runtime.storage.group_commit import GroupCommit
from runtime.storage.reminder_writes import SettleReminder
from runtime.storage.writes import Inspect
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord, now
from runtime.values.reminders import ReminderRecord

logger = logging.getLogger("runtime")

PAGE = 64
# The seconds that a reminder is put off after each failure. After one more failure it is dropped.
RETRY_DELAYS = (60, 600, 3600, 6 * 3600)
_SETTLE_TIMEOUT = 5.0
# A page that is older than this gives no tenant a second turn. Otherwise a tenant whose reminder
# fell due after it was read would wait for a whole page of another's.
_PAGE_SECONDS = 1.0


class DueReminders:
    """The reminders of a runtime's storage."""

    def __init__(self, storage: Storage, commits: GroupCommit, leases: Leases) -> None:
        self._storage = storage
        self._commits = commits
        self._leases = leases

    async def fire(self, queue: str, deliver: DeliverReminder) -> bool:
        """Deliver a page of the queue's due reminders, one at a time. Return whether any fired."""
        served: set[str] = set()
        damage = None
        page = await self._storage.due_reminders(queue, now(), PAGE)
        stale_at = anyio.current_time() + _PAGE_SECONDS
        for session_id, key in page:
            if key.tenant in served and anyio.current_time() >= stale_at:
                break
            async with self._leases.hold(
                f"reminders:{session_id}:{queue}", tenant=key.tenant
            ) as lease:
                if lease is None:
                    continue
                try:
                    if await self._fire_earliest(session_id, key, queue, deliver):
                        served.add(key.tenant)
                except DamagedError as error:
                    damage = error
        # A damaged session stays due, so it is reported only after the others have had their turn.
        if damage and not served:
            raise damage
        return bool(served)

    async def _fire_earliest(
        self, session_id: int, key: SessionKey, queue: str, deliver: DeliverReminder
    ) -> bool:
        # A write and not a read, since a reminder that could not be removed would fire for ever.
        await (receipt := self._commits.submit(Inspect(key))).wait()
        session = receipt.outcome.session
        if session is None or session.id != session_id:
            return False
        record = next((each for each in session.reminders if each.queue == queue), None)
        if record is None or record.due > now():
            return False
        error = await deliver(to_reminder(key, record))
        if isinstance(error, ClosedError):
            raise error  # The actor or the runtime is stopping, so it stays due for another.
        retry = _retry_of(session, record) if error else None
        # If a stop released the lease before this commit, another process would fire it again.
        with anyio.move_on_after(_SETTLE_TIMEOUT, shield=True):
            await self._commits.submit(SettleReminder(key, session_id, record, retry)).wait()
        return True


def _retry_of(session: SessionRecord, failed: ReminderRecord) -> ReminderRecord | None:
    if failed.failures >= len(RETRY_DELAYS):
        logger.error("The reminder %r of %r kept failing, and is dropped", failed.name, session.key)
        return None
    due = now() + RETRY_DELAYS[failed.failures] * 10**6
    return failed._replace(due=due, failures=failed.failures + 1)
