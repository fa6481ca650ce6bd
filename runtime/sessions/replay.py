"""Follow a turn that this process does not run: one that has ended, or is another's."""

from collections.abc import Sequence

import anyio

from runtime.sessions import endings
from runtime.sessions.log import Begin, Thought, TurnLog
from runtime.sessions.pieces import Piece
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.relay import BACKSTOP, Relay
from runtime.storage.base import POLL_INTERVAL
from runtime.storage.writes import RequestCancel
from runtime.values.messages import Role, TurnStatus
from runtime.values.records import MessageRecord, SessionRecord, StoredTurn

_SLOWEST_POLL = 0.5


class Replay:
    """Fills a log from stored rows. It has no task: whoever waits on it reads storage.

    With Redis, it also takes the pieces of the next message, if they continue what it has.
    """

    def __init__(self, registry: SessionRegistry, session: SessionRecord, turn: StoredTurn) -> None:
        self.log = TurnLog(registry.limits.max_reply_bytes, turn.record.number)
        self.record = turn.record._replace(size=0)
        self._registry = registry
        self.session = session
        self._polling = anyio.Lock()
        self._interval = POLL_INTERVAL
        self._stirred = anyio.Event()
        # Where the pieces that we have taken end.
        self._live = Piece(0, 0, 0, 0)
        self._stale = False
        self._missed = True
        self._follow_at = 0.0
        # Polls count from here, so that waits which are cut short do not put them off.
        self._read_at = anyio.current_time()
        self._take(turn)

    def _take(self, turn: StoredTurn) -> None:
        messages = turn.messages
        if self._heard_in_vain(turn):
            self.record = self.record._replace(status=TurnStatus.INTERRUPTED)
            self.log.finish(self.record.attempt, TurnStatus.INTERRUPTED, endings.interrupted())
            return
        for row in messages:
            if row.seq >= self.record.size:
                self._add(row)
        self.record = record = turn.record
        if not record.status.is_open:
            replies = [row.content.text for row in messages if row.content.role is Role.ASSISTANT]
            outcome = endings.to_outcome(record, replies[-1] if replies else "")
            self.log.finish(record.attempt, record.status, outcome)

    def _heard_in_vain(self, turn: StoredTurn) -> bool:
        """Whether our pieces were never stored, and a new attempt would repeat them."""
        live = self._live[:2]
        return (
            turn.record.attempt != self.record.attempt
            and live == (self.record.attempt, self.record.size)
            and not any((row.attempt, row.seq) == live for row in turn.messages)
        )

    def _add(self, row: MessageRecord) -> None:
        live, message = self._live, row.content
        if live[:2] != (row.attempt, row.seq) or message.role is not Role.ASSISTANT:
            self.log.replay(row.attempt, row.seq, message)
            return
        thought, text = message.reasoning[live.reasoning :], message.text[live.offset :]
        self.log.items += [Thought(thought)] if thought else []
        self.log.items += [text] if text else []
        self.log.items += message.tool_calls

    def hear(self, pieces: Sequence[Piece], stored: bool) -> None:
        if self.log.end is not None:
            return
        self._stale |= stored
        expected = self.record.attempt, self.record.size
        for piece in pieces:
            if piece[:2] > expected:
                self._stale = self._missed = True
            elif piece[:2] == expected:
                self._splice(piece)
        self._stirred.set()

    def _splice(self, piece: Piece) -> None:
        begun = self._live[:2] == piece[:2]
        live = self._live if begun else Piece(piece.attempt, piece.message, 0, 0)
        if piece.offset > live.offset or piece.reasoning > live.reasoning:
            self._missed = True
            return
        known = live.reasoning - piece.reasoning if piece.is_thought else live.offset - piece.offset
        if not (text := piece.text[known:]):
            return
        if not begun:
            self.log.items.append(Begin(piece.attempt, piece.message))
        if piece.is_thought:
            self.log.items.append(Thought(text))
            self._live = live._replace(reasoning=live.reasoning + len(text))
        else:
            self.log.items.append(text)
            self._live = live._replace(offset=live.offset + len(text))

    async def wait_for_more(self) -> None:
        seen, count = self.record, len(self.log.items)
        async with self._polling:
            if self.record is not seen or len(self.log.items) > count:
                return
            relay = self._registry.relay
            if not self._stale:
                self._stirred = anyio.Event()
                if relay is not None and relay.up:
                    await self._listen(relay)
                else:
                    with anyio.CancelScope(deadline=self._read_at + self._interval):
                        await self._stirred.wait()
                    self._stale = True
            if self._stale:
                await self._read()

    async def _listen(self, relay: Relay) -> None:
        now = anyio.current_time()
        if self.record.claim and (self._missed or now >= self._follow_at):
            relay.follow(self.record.claim, self, self._missed)
            self._missed, self._follow_at = False, now + BACKSTOP
        poll_at = self._read_at + BACKSTOP
        with anyio.CancelScope(deadline=min(self._follow_at, poll_at)):
            await self._stirred.wait()
        self._stale |= anyio.current_time() >= min(self._follow_at, poll_at)

    async def _read(self) -> None:
        seen, self._stale = self.record, False
        found = await self._registry.storage.turns(self.session.id, seen.number, seen.number)
        self._read_at = anyio.current_time()
        if found:
            self._take(found[0])
        else:
            self.record = seen._replace(status=TurnStatus.CANCELLED)
            self.log.finish(seen.attempt, TurnStatus.CANCELLED, endings.deleted())
        quiet = self.record == seen and not seen.cancel_requested
        self._interval = min(self._interval * 1.25, _SLOWEST_POLL) if quiet else POLL_INTERVAL

    async def wait_for_end(self) -> None:
        while self.log.end is None:
            await self.wait_for_more()

    async def request_cancel(self) -> None:
        if self.log.end is None:
            session = self.session
            write = RequestCancel(session.key, session.id, self.record.number)
            await self._registry.submit(write).wait()
            # The end is near, so whoever waits should stop backing off.
            self._interval = POLL_INTERVAL
            self._stirred.set()
