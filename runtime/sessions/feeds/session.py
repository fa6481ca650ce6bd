"""The feed of a session: the events of its turns, one turn after another.

All that the feed knows is its position, and any process can go on from that, since a turn's events
follow from its rows. It reads the turn that the position is in to its end, and then the next.

The last turn can go on after it has ended: a request is retried, an appended question is adopted,
or a reply is appended to an appended turn. Each raises the session's `revision`, and the feed then
reads that turn again. So that the rows of such a reply come after it, the end of an appended turn
has the position of the row that would be next.
"""

from dataclasses import replace

from runtime.errors import InvalidInputError
from runtime.sessions.feeds.base import BaseFeed
from runtime.sessions.follower import TurnFollower
from runtime.sessions.parts import Parts
from runtime.sessions.readers import EventReader
from runtime.sessions.run import TurnRun
from runtime.sessions.source import TurnSource, feed_of
from runtime.sessions.transcript import to_messages
from runtime.sessions.watcher import Watch
from runtime.storage.encoding import to_path
from runtime.values.events import END, EndEvent, Event, Position, RestartEvent, TextEvent
from runtime.values.feeds import (
    LAST_ATTEMPT,
    FeedPosition,
    SessionDeletedEvent,
    SessionEvent,
    TurnStartedEvent,
)
from runtime.values.keys import SessionKey
from runtime.values.messages import Role, TurnStatus
from runtime.values.records import SessionRecord, StoredTurn, TurnRecord

_NO_ROWS = 2**30


def _end_of(turn: TurnRecord) -> Position:
    return Position(turn.number, turn.attempt, END if turn.attempt else turn.size)


def _start_of(session: SessionRecord, turn: StoredTurn, at: Position) -> TurnStartedEvent:
    first = next(iter(to_messages(session, [StoredTurn(turn.record, turn.rows[:1])])), None)
    question = first if first and first.role is Role.USER else None
    author = first.author if first else None
    return TurnStartedEvent(at, turn.record.number, question, author, turn.record.replaces)


class _FollowedTurn:
    __slots__ = ("authors", "events", "held", "seen", "source")

    def __init__(self, source: TurnSource, stored: StoredTurn, after: Position, seen: int) -> None:
        self.source = source
        self.events = EventReader(source, after)
        self.authors = {
            row.seq: author for row in stored.messages if (author := row.content.author)
        }
        # An event that was read, and must follow a `RestartEvent`.
        self.held: Event | None = None
        # The watch's version before the turn was last read.
        self.seen = seen

    @property
    def is_idle(self) -> bool:
        """Whether no process has it. That can last for hours, so it is not polled."""
        feed = self.source.feed
        return isinstance(feed, TurnFollower) and feed.record.claim is None and not feed.retry


class SessionFeed(BaseFeed[SessionEvent]):
    """What `Session.events` returns. Iterate over it, in an `async with` if you like.

    It opens on entering or at the first read, and closes on leaving or once it is dropped.
    """

    _at: FeedPosition

    def __init__(self, parts: Parts, key: SessionKey, after: Position | int | str | None) -> None:
        super().__init__(parts, key.tenant, to_path(key))
        self._key = key
        self._after = None if after is None else FeedPosition.given(after)
        self._session: SessionRecord | None = None
        # The watch's version before `_session` was read.
        self._seen = -1
        self._turn: _FollowedTurn | None = None
        # The session's revision before the position's turn was read. None if it must be read.
        self._revision: int | None = None

    @property
    def position(self) -> Position | None:
        """That of the last event, or of the start. It is None until the feed has opened."""
        return self._at if self._watch else None

    async def _begin(self, watch: Watch) -> None:
        await self._read_session(watch)
        session, after = self._session, self._after
        session_id, last = (session.id, session.last_turn) if session else (0, 0)
        if after is None:
            self._at = await self._present(session)
        elif after.session not in (None, session_id):
            self._at = after
        elif after.turn > last:
            raise InvalidInputError(f"`after` is in turn {after.turn}, which the session lacks.")
        else:
            self._at = FeedPosition.of(session_id, after)

    async def _present(self, session: SessionRecord | None) -> FeedPosition:
        """Just before the first open turn, or else at the end."""
        if session is None or not session.head:
            return FeedPosition.past(0, 0)
        reader = self._parts.services.reader(self._key)
        found = await reader.turns(session.id, session.head, session.head, _NO_ROWS)
        if not found or found[0].record.status.is_open:
            return FeedPosition.past(session.id, session.head - 1)
        self._revision = session.revision
        return FeedPosition.of(session.id, _end_of(found[0].record))

    async def _read_session(self, watch: Watch) -> None:
        version = watch.version
        self._session = await self._parts.services.reader(self._key).session(self._key)
        self._seen = version

    async def _next(self, watch: Watch) -> SessionEvent:
        while True:
            if self._must_look:
                self._look_at = self._parts.watcher.next_look(watch)
                watch.wake()
            if self._turn is None:
                if event := await self._between_turns(watch):
                    return event
            elif event := self._take(self._turn):
                return event
            elif self._turn is not None:
                await self._wait_in_turn(watch, self._turn)

    async def _between_turns(self, watch: Watch) -> SessionEvent | None:
        """Take one step toward the next turn that has events."""
        session, at = self._session, self._at
        if self._seen != watch.version:
            await self._read_session(watch)
        elif at.session and (session is None or session.id != at.session):
            self._at = FeedPosition.past(0, 0)
            return SessionDeletedEvent(self._at)
        elif session is None:
            await self._wait(watch, self._seen)
        elif self._may_have_gone_on(session):
            await self._follow(watch, session, at)
        elif at.turn >= session.last_turn:
            await self._wait(watch, self._seen)
        elif stored := await self._follow(watch, session, Position(at.turn + 1)):
            self._at = FeedPosition.of(session.id, Position(at.turn + 1))
            return _start_of(session, stored, self._at)
        return None

    def _may_have_gone_on(self, session: SessionRecord) -> bool:
        is_in_turn = 0 < self._at.turn <= session.last_turn and self._at.attempt != LAST_ATTEMPT
        return is_in_turn and self._revision != session.revision

    async def _follow(
        self, watch: Watch, session: SessionRecord, after: Position
    ) -> StoredTurn | None:
        parts, version = self._parts, watch.version
        found = await parts.services.reader(self._key).turns(session.id, after.turn, after.turn)
        if not found:
            watch.wake()  # The session was deleted.
            return None
        source = TurnSource(parts, feed_of(parts, session, found[0]))
        self._turn = _FollowedTurn(source, found[0], after, version)
        self._revision = session.revision
        return found[0]

    def _take(self, turn: _FollowedTurn) -> Event | None:
        """Give the turn's next event if it is there, and let go of a turn that has no more."""
        event, turn.held = turn.held or turn.events.next_ready(), None
        at, feed = self._at, turn.source.feed
        if event is None:
            if feed.log.end is not None:
                self._turn = None
            return None
        position = event.position
        if isinstance(event, EndEvent):
            if event.status is TurnStatus.INTERRUPTED and isinstance(feed, TurnRun):
                # A run that has lost its storage does not know how its turn ended.
                self._turn = self._revision = None
                return None
            if not position.attempt and (position := _end_of(feed.record)) <= at:
                self._turn = None
                return None
            if event.status is TurnStatus.MERGED:
                event = replace(event, merged_into=feed.record.merged_into)
            # Delivering the reply is its sender's job.
            event = replace(event, reply=event.reply and replace(event.reply, is_repeat=True))
        elif isinstance(event, TextEvent) and position.message in turn.authors:
            event = replace(event, author=turn.authors[position.message])
        if position.attempt > at.attempt and at.message and not isinstance(event, RestartEvent):
            # A retry stores no note of its start, and the reader has text or an end to take back.
            turn.held, position = event, Position(*position[:2])
            event = RestartEvent(position)
        self._at = FeedPosition.of(feed.session.id, position)
        return replace(event, position=self._at)

    async def _wait_in_turn(self, watch: Watch, turn: _FollowedTurn) -> None:
        if not turn.is_idle:
            async with self._parts.services.pool.slot_released():
                await turn.source.wait_for_more()
        elif (version := watch.version) == turn.seen:
            await self._wait(watch, version)
        else:
            await turn.source.refresh()
            turn.seen = version
