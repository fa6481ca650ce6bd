"""What a reader of a turn sees."""

import re
import sys
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, Self

from runtime.errors import InvalidInputError
from runtime.values.messages import Reply, ToolCall, TurnStatus

END = sys.maxsize
_POSITION = re.compile(
    r"([0-9]{1,9})\.([0-9]{1,9})\.(?:end|([0-9]{1,9})\.([0-9]{1,12})\.([0-9]{1,12}))"
)


class Position(NamedTuple):
    """How far a reader has come in a turn. Pass it to `Turn.events(after=...)` to resume there.

    `str(position)` is the form to send to a client. A position can be worked out from the stored
    messages, so it stays valid after the turn has ended, and in any process.

    `offset` counts a message's characters and then its tool calls. Reasoning has a count of its
    own, since storage does not keep how it was interleaved with the text.
    """

    turn: int = 0
    attempt: int = 0
    message: int = 0
    offset: int = 0
    reasoning: int = 0

    def __str__(self) -> str:
        return ".".join(map(str, (*self[:2], "end") if self.message == END else self))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `str(position)` back. Any other text raises `InvalidInputError`."""
        found = _POSITION.fullmatch(text) if isinstance(text, str) else None
        if found is None:
            raise InvalidInputError("`after` must be the `position` of an event.")
        if found[3] is None:
            return cls(int(found[1]), int(found[2]), END)
        return cls(*map(int, found.groups()))


@dataclass(frozen=True, slots=True)
class TextEvent:
    """The next piece of the reply's text. In a feed, an appended reply has its `author`."""

    position: Position
    text: str
    author: str | None = field(default=None, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class ReasoningEvent:
    """The next piece of the model's reasoning, for models that show it."""

    position: Position
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallEvent:
    """The model has asked for a tool to be called."""

    position: Position
    call: ToolCall


@dataclass(frozen=True, slots=True)
class ToolResultEvent:
    """The tool call `call_id` has ended. `text` is the result that the model is given."""

    position: Position
    call_id: str
    text: str
    is_error: bool


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A tool call that a turn waits for.

    Attributes:
        id: Names the call in a decision. It is unique in the session.
        name: The tool's name.
        arguments: The JSON text that the model wrote, which is what runs.
        call_id: The model's own id, as in the `ToolCallEvent`. Models reuse theirs.
        kind: An "approval" is approved or denied. An "answer" is answered or denied.
        by: With "user", the session's user may decide as well as the host.
        expires_at: When the turn is cancelled, if it is still waiting.
    """

    id: str
    name: str
    arguments: str
    call_id: str
    kind: Literal["approval", "answer"]
    by: Literal["host", "user"]
    expires_at: datetime


@dataclass(frozen=True, slots=True)
class WaitingEvent:
    """The turn began to wait for decisions on `calls`. A `DecisionEvent` follows for each."""

    position: Position
    calls: tuple[PendingCall, ...]


@dataclass(frozen=True, slots=True)
class DecisionEvent:
    """The pending call `id` has been decided."""

    position: Position
    id: str
    decision: Literal["approved", "denied", "answered"]


@dataclass(frozen=True, slots=True)
class RestartEvent:
    """A new attempt carries the turn on, from its last stored step.

    Discard the text and reasoning that came after the last tool event. They were never stored.
    """

    position: Position


@dataclass(frozen=True, slots=True)
class EndEvent:
    """The last event. A completed turn has a `reply`, a merged one neither, others an `error`."""

    position: Position
    status: TurnStatus
    reply: Reply | None
    error: Exception | None
    # For a merged turn, the later one that answers for it.
    merged_into: int | None = field(default=None, repr=False, kw_only=True)


Event = (
    TextEvent
    | ReasoningEvent
    | ToolCallEvent
    | ToolResultEvent
    | WaitingEvent
    | DecisionEvent
    | RestartEvent
    | EndEvent
)
"""Any event of a turn. Each has a `position`, from which a reader can resume."""
