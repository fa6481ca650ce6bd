"""Follow a turn that this process does not run: one that has ended, is unclaimed, or is another's.

A follower fills a log from two sources. Stored rows are the truth, and are polled. With Redis, the
turn's process also forwards the message that it is writing, in fragments.

Invariants:

- The log holds the rows before `_place`, and then at most the start of the next message.
- A fragment is taken only if it continues exactly what the log has. After a gap the follower asks
  for the message again from its start. When the row is stored, only its remainder is added.
- There is no task. Whoever waits on the follower does the polling, one waiter at a time, so a
  follower that nobody reads costs nothing and needs no clean-up.
- A process has one follower for each open turn, however many read it. A poll reads only new rows.

Races:

- Fragments can be ahead of our last read of storage. They are dropped, and storage is read again.
- A process can die after it has forwarded text that it never stored. A turn that resumes then has
  a RESTART note, which tells readers to discard it. A caller's retry has none, and a reader would
  get the text twice, so for this follower the turn ends as interrupted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.sessions import endings
from runtime.sessions.log import MessageStart, Reasoning, TurnLog, next_place, rows_with_events
from runtime.sessions.relay import BACKSTOP, Fragment, Relay
from runtime.sessions.run import TurnRun
from runtime.sessions.services import Services
from runtime.storage.base import POLL_INTERVAL
from runtime.storage.writes import RequestCancel
from runtime.values.events import PendingCall
from runtime.values.messages import Role, TurnStatus, last_said
from runtime.values.progress import NoteKind, pending_calls
from runtime.values.records import (
    MessageRecord,
    NoteRecord,
    SessionRecord,
    StoredTurn,
    TurnRecord,
    now,
)

_SLOWEST_POLL = 0.5


@dataclass(slots=True)
class ExpectedRetry:
    """This process means to send the turn's request again, if `attempt` is interrupted."""

    attempt: int
    is_coming: bool = True

    def hides_end_of(self, turn: TurnRecord) -> bool:
        is_that_attempt = (turn.status, turn.attempt) == (TurnStatus.INTERRUPTED, self.attempt)
        return self.is_coming and is_that_attempt


def _state_of(turn: TurnRecord) -> tuple[object, ...]:
    return turn.status, turn.attempt, turn.size, turn.claim, turn.cancel_requested


class TurnFollower:
    def __init__(
        self,
        services: Services,
        relay: Relay | None,
        session: SessionRecord,
        turn: StoredTurn,
        retry: ExpectedRetry | None = None,
    ) -> None:
        # The calls that the turn waited for when it was last read.
        self.pending: list[PendingCall] = []
        self.retry = retry
        self._rows: tuple[MessageRecord | NoteRecord, ...] = ()
        self.log = TurnLog(services.limits.max_reply_bytes, turn.record.number)
        self.record = turn.record._replace(size=0)
        if retry and retry.hides_end_of(turn.record):
            self.record = self.record._replace(status=TurnStatus.QUEUED)
        self.session = session
        # The place of the next row that has events.
        self._place = 0
        self._services = services
        self._relay = relay
        self._polling = anyio.Lock()
        self._interval = POLL_INTERVAL
        self._wakeup = Wakeup()
        # Where the fragments that we have taken end. No row has this place, though an appended
        # turn's first has attempt 0 and place 0.
        self._streamed = Fragment(-1, 0, 0, 0)
        self._must_read = False
        self._reads = 0
        self._has_gap = True
        self._ask_again_at = 0.0
        # Polls count from here, so that waits which are cut short do not put them off.
        self._read_at = anyio.current_time()
        self._take_stored(turn)

    def _take_stored(self, turn: StoredTurn) -> None:
        if self.retry and self.retry.hides_end_of(turn.record):
            return
        if self._streamed_text_was_discarded(turn):
            self.record = self.record._replace(status=TurnStatus.INTERRUPTED)
            self.log.finish(self.record.attempt, TurnStatus.INTERRUPTED, endings.interrupted())
            return
        for row in rows_with_events(turn):
            if row.seq >= self._place:
                self._add_row(row)
        self._has_gap |= turn.record.claim != self.record.claim
        self.record = record = turn.record
        self._rows, self._place = turn.rows, next_place(turn)
        self.pending = pending_calls(turn)
        if not record.status.is_open:
            outcome = endings.to_outcome(record, last_said([row.content for row in turn.messages]))
            self.log.finish(record.attempt, record.status, outcome)

    def _streamed_text_was_discarded(self, turn: StoredTurn) -> bool:
        streamed = self._streamed[:2]
        return (
            turn.record.attempt != self.record.attempt
            and streamed == (self.record.attempt, self._place)
            and not any(
                (row.attempt, row.seq) == streamed
                if isinstance(row, MessageRecord)
                else (row.kind, row.seq) == (NoteKind.RESTART, streamed[1])
                for row in rows_with_events(turn)
            )
        )

    def _add_row(self, row: MessageRecord | NoteRecord) -> None:
        streamed = self._streamed
        is_reply = isinstance(row, MessageRecord) and row.content.role is Role.ASSISTANT
        if streamed[:2] != (row.attempt, row.seq) or not is_reply:
            self.log.add_row(row)
            return
        assert isinstance(row, MessageRecord)
        message = row.content
        reasoning, text = message.reasoning[streamed.reasoning :], message.text[streamed.offset :]
        self.log.items += [Reasoning(reasoning)] if reasoning else []
        self.log.items += [text] if text else []
        self.log.items += message.tool_calls

    def receive(self, fragments: Sequence[Fragment], stored: bool) -> None:
        """The relay calls this. `stored` says that storage may have new rows."""
        if self.log.end is not None:
            return
        self._must_read |= stored
        expected = self.record.attempt, self._place
        for fragment in fragments:
            if fragment[:2] > expected:
                self._must_read = self._has_gap = True
            elif fragment[:2] == expected:
                self._add_fragment(fragment)
        self._wakeup.notify()

    def _add_fragment(self, fragment: Fragment) -> None:
        begun = self._streamed[:2] == fragment[:2]
        have = self._streamed if begun else Fragment(fragment.attempt, fragment.message, 0, 0)
        if fragment.offset > have.offset or fragment.reasoning > have.reasoning:
            self._has_gap = True
            return
        if fragment.is_reasoning:
            text = fragment.text[have.reasoning - fragment.reasoning :]
        else:
            text = fragment.text[have.offset - fragment.offset :]
        if not text:
            return
        if not begun:
            self.log.items.append(MessageStart(fragment.attempt, fragment.message))
        if fragment.is_reasoning:
            self.log.items.append(Reasoning(text))
            self._streamed = have._replace(reasoning=have.reasoning + len(text))
        else:
            self.log.items.append(text)
            self._streamed = have._replace(offset=have.offset + len(text))

    async def wait_for_more(self) -> None:
        reads, count = self._reads, len(self.log.items)
        async with self._polling:
            if self._reads > reads or len(self.log.items) > count or self.log.end is not None:
                return  # The waiter before us has done it.
            if not self._must_read:
                if self._relay is not None and self._relay.up and self.record.claim:
                    await self._wait_for_fragments(self._relay)
                else:
                    with anyio.CancelScope(deadline=self._read_at + self._interval):
                        await self._wakeup.wait()
                    self._must_read = True
            if self._must_read:
                await self._read()

    async def _wait_for_fragments(self, relay: Relay) -> None:
        time = anyio.current_time()
        if self.record.claim and (self._has_gap or time >= self._ask_again_at):
            relay.follow(self.record.claim, self, self._has_gap)
            self._has_gap, self._ask_again_at = False, time + BACKSTOP
        deadline = min(self._ask_again_at, self._read_at + BACKSTOP)
        with anyio.CancelScope(deadline=deadline):
            await self._wakeup.wait()
        self._must_read |= anyio.current_time() >= deadline

    async def read(self) -> None:
        """Read the turn now."""
        # The waiter who holds the lock must read too, or each one before us would sleep in turn.
        self._must_read = True
        self._wakeup.notify()
        async with self._polling:
            await self._read()

    async def _read(self) -> None:
        if self.log.end is not None:
            return
        seen, self._must_read = self.record, False
        reader, rows = self._services.reader(self.session.key), self._rows
        try:
            found = await reader.turns(self.session.id, seen.number, seen.number, len(rows))
        except BaseException:
            self._must_read = True  # The next waiter takes it over.
            raise
        self._reads += 1
        self._read_at = anyio.current_time()
        if found and not found[0].rows and _state_of(found[0].record) == _state_of(seen):
            self.record = found[0].record
        elif found:
            self._take_stored(StoredTurn(found[0].record, rows + found[0].rows))
        else:
            self.record, self.pending = seen._replace(status=TurnStatus.CANCELLED), []
            self.log.finish(seen.attempt, TurnStatus.CANCELLED, endings.deleted())
        is_quiet = _state_of(self.record) == _state_of(seen) and not seen.cancel_requested
        self._interval = min(self._interval * 1.25, _SLOWEST_POLL) if is_quiet else POLL_INTERVAL

    async def wait_for_end(self) -> None:
        while self.log.end is None:
            await self.wait_for_more()

    async def request_cancel(self) -> None:
        if self.log.end is None:
            if self.retry is not None:
                self.retry.is_coming = False
            session = self.session
            write = RequestCancel(session.key, session.id, self.record.number, now())
            await self._services.submit(write).wait()
            await self.read()


@dataclass(slots=True)
class MergeWalk:
    """One caller's way along `merged_into`, to the turn that answers for a burst."""

    reached: int
    # It stays None if the caller leaves or fails first.
    answer: TurnRun | TurnFollower | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)


class Followers:
    """The followers that somebody in this process still holds."""

    def __init__(self, services: Services, relay: Relay | None) -> None:
        self._services = services
        self._relay = relay
        self._of_turn: WeakValueDictionary[tuple[int, int], TurnFollower] = WeakValueDictionary()
        # The walks that are under way, by the session's id and each turn that they have come to.
        self.walks: dict[tuple[int, int], MergeWalk] = {}

    def of(
        self, session: SessionRecord, turn: StoredTurn, retry: ExpectedRetry | None
    ) -> TurnFollower:
        """`turn` was just read. A follower that has seen less, or something else, is not shared."""
        name = session.id, turn.record.number
        follower = self._of_turn.get(name)
        is_current = follower and _state_of(follower.record) == _state_of(turn.record)
        if follower is None or not is_current or follower.retry is not retry:
            follower = TurnFollower(self._services, self._relay, session, turn, retry)
            if turn.record.status.is_open:
                self._of_turn[name] = follower
        return follower
