"""Follow a turn that this process does not run: one that has ended, or is another's."""

import anyio

from runtime.sessions import endings
from runtime.sessions.log import TurnLog
from runtime.sessions.registry import SessionRegistry
from runtime.storage.base import POLL_INTERVAL
from runtime.storage.writes import RequestCancel
from runtime.values.messages import Role, TurnStatus
from runtime.values.records import SessionRecord, StoredTurn


class Replay:
    """Fills a log from stored rows. It has no task: whoever waits on it reads storage."""

    def __init__(self, registry: SessionRegistry, session: SessionRecord, turn: StoredTurn) -> None:
        self.log = TurnLog(registry.limits.max_reply_bytes, turn.record.number)
        self.record = turn.record._replace(size=0)
        self._registry = registry
        self.session = session
        self._polling = anyio.Lock()
        self._take(turn)

    def _take(self, turn: StoredTurn) -> None:
        messages = turn.messages
        for row in messages:
            if row.seq >= self.record.size:
                self.log.replay(row.attempt, row.seq, row.content)
        self.record = record = turn.record
        if not record.status.is_open:
            replies = [row.content.text for row in messages if row.content.role is Role.ASSISTANT]
            outcome = endings.to_outcome(record, replies[-1] if replies else "")
            self.log.finish(record.attempt, record.status, outcome)

    async def wait_for_more(self) -> None:
        seen = self.record
        async with self._polling:
            if self.record is not seen:
                return
            await anyio.sleep(POLL_INTERVAL)
            found = await self._registry.storage.turns(self.session.id, seen.number, seen.number)
            if found:
                self._take(found[0])
            else:
                self.record = seen._replace(status=TurnStatus.CANCELLED)
                self.log.finish(seen.attempt, TurnStatus.CANCELLED, endings.deleted())

    async def wait_for_end(self) -> None:
        while self.log.end is None:
            await self.wait_for_more()

    async def request_cancel(self) -> None:
        if self.log.end is None:
            session = self.session
            write = RequestCancel(session.key, session.id, self.record.number)
            await self._registry.submit(write).wait()
