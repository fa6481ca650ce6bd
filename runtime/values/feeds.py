"""What a reader of a feed sees, besides the events of turns."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from runtime.errors import InvalidInputError
from runtime.values.events import END, Event, Position
from runtime.values.messages import Message, SessionInfo

_SESSION_AND_REST = re.compile(r"([0-9a-f]{1,16})-(.*)")
_TURN = re.compile(r"[0-9]{1,9}")
# As an attempt, it is past any that a turn can have.
LAST_ATTEMPT = 999_999_999


class FeedPosition(Position):
    """A position that also names its session, since a later one can have the same key.

    `session` is 0 before there is one, and None where the caller did not say.
    """

    session: int | None = None

    @classmethod
    def of(cls, session: int | None, position: Position) -> Self:
        made = cls(*position)
        made.session = session
        return made

    @classmethod
    def past(cls, session: int | None, turn: int) -> Self:
        return cls.of(session, Position(turn, LAST_ATTEMPT, END))

    @classmethod
    def given(cls, after: object) -> Self:
        """Check what a caller passed as `after`."""
        if isinstance(after, cls):
            return after
        text = str(after) if isinstance(after, Position | int | str) else ""
        session = None
        if found := _SESSION_AND_REST.fullmatch(text):
            session, text = int(found[1], 16), found[2]
        if _TURN.fullmatch(text):
            return cls.past(session, int(text))
        try:
            return cls.of(session, Position.parse(text))
        except InvalidInputError:
            raise InvalidInputError(
                "`after` must be the `position` of an event, or the number of a turn."
            ) from None

    def __str__(self) -> str:
        within = str(self.turn) if self.attempt == LAST_ATTEMPT else super().__str__()
        return within if self.session is None else f"{self.session:x}-{within}"


@dataclass(frozen=True, slots=True)
class TurnStartedEvent:
    """The first event of each turn in a session's feed.

    Attributes:
        position: Where to resume from.
        turn: The turn's number.
        question: None if the turn was appended, and begins with another role's message.
        author: Who wrote the turn's first message.
        replaces: The turn stands in place of that one, and of all between the two.
    """

    position: Position
    turn: int
    question: Message | None
    author: str | None
    replaces: int | None


@dataclass(frozen=True, slots=True)
class SessionDeletedEvent:
    """The session was deleted. Any later events are those of a new one with the same name."""

    position: Position


SessionEvent = Event | TurnStartedEvent | SessionDeletedEvent
"""Any event of a session's feed. Each has a `position`, from which a reader can resume."""


@dataclass(frozen=True, slots=True)
class Change:
    """A change to a scope's list of sessions.

    Attributes:
        position: What to pass as `after` when opening the feed again.
        kind: "updated" is a turn that began, waits or ended. "reset" means: list again.
        conversation: The session's name. None with "reset".
        session: Its line of the list, as it is now. None with "deleted" and "reset".
    """

    position: str
    kind: Literal["created", "renamed", "updated", "deleted", "reset"]
    conversation: str | None = None
    session: SessionInfo | None = None
