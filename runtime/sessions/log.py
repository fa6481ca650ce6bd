"""A turn's events, kept once. Readers follow with cursors, so a slow one holds nothing up."""

from collections.abc import Sequence
from typing import NamedTuple

from anyio.lowlevel import checkpoint

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import too_long
from runtime.validation import utf8_size
from runtime.values.events import END, EndEvent, Position
from runtime.values.messages import PromptMessage, Reply, Role, ToolCall, TurnStatus
from runtime.values.progress import PLACELESS_NOTES, NoteKind
from runtime.values.records import MessageRecord, NoteRecord, StoredTurn


class MessageStart(NamedTuple):
    """The items that follow belong to this message."""

    attempt: int
    message: int


class Reasoning(NamedTuple):
    text: str


# A `str` is a piece of text, and a `PromptMessage` a tool's result. Events are made on reading,
# so that the path of a token creates no object.
Item = str | MessageStart | Reasoning | ToolCall | PromptMessage | NoteRecord

_NOTES_WITH_EVENTS = (NoteKind.WAIT, NoteKind.DECISION, NoteKind.RESTART)


def rows_with_events(turn: StoredTurn) -> list[MessageRecord | NoteRecord]:
    """Each has its place as its `seq`: that of the first placeless note just before it, if any."""
    notes = [note for note in turn.notes if note.kind in _NOTES_WITH_EVENTS]
    rows: list[MessageRecord | NoteRecord] = [*turn.messages, *notes]
    rows.sort(key=lambda row: row.seq)
    if placeless := _placeless_rows(turn):
        return [row._replace(seq=_place_of(row.seq, placeless)) for row in rows]
    return rows


def next_place(turn: StoredTurn) -> int:
    """The place of the next row that has events."""
    return _place_of(turn.record.size, _placeless_rows(turn))


def _placeless_rows(turn: StoredTurn) -> set[int]:
    return {note.seq for note in turn.notes if note.kind in PLACELESS_NOTES}


def _place_of(seq: int, placeless: set[int]) -> int:
    while seq - 1 in placeless:
        seq -= 1
    return seq


class TurnLog:
    """Also the `ReplySink` that a model writes its reply to."""

    __slots__ = (
        "_draft",
        "_ended",
        "_more",
        "_room",
        "awaits_slot",
        "end",
        "is_left",
        "items",
        "max_bytes",
        "turn",
        "wait_for_more",
    )

    def __init__(self, max_bytes: int, turn: int = 0) -> None:
        self.turn = turn
        self.items: list[Item] = []
        self.end: EndEvent | None = None
        # Whether its run has stopped, with the turn still open. The rest is then in another log.
        self.is_left = False
        # Whether the model call for the current message has yet to start.
        self.awaits_slot = False
        self.max_bytes = max_bytes
        self._room = max_bytes
        self._draft = 0
        self._more = Wakeup()
        self.wait_for_more = self._more.wait  # Bound here, to save a call for every token.
        self._ended = Wakeup()

    def begin(self, attempt: int, message: int) -> None:
        self.items.append(MessageStart(attempt, message))
        self.seal()
        self.awaits_slot = True

    def call_started(self) -> None:
        self.awaits_slot = False

    def text(self, piece: str) -> None:
        # This runs for every token, so ASCII is counted without a call.
        self._room -= len(piece) if piece.isascii() else utf8_size(piece)
        if self._room < 0:
            raise too_long(self.max_bytes)
        self.items.append(piece)
        self._more.notify()

    def reasoning(self, piece: str) -> None:
        self.text(piece)
        self.items[-1] = Reasoning(piece)

    @property
    def shown(self) -> bool:
        return len(self.items) > self._draft

    @property
    def received(self) -> int:
        return self.max_bytes - self._room

    def draft(self) -> PromptMessage | None:
        """The reply so far, if there is any."""
        items = self.items[self._draft :]
        if not items:
            return None
        text = "".join(item for item in items if isinstance(item, str))
        reasoning = "".join(item.text for item in items if isinstance(item, Reasoning))
        return PromptMessage(Role.ASSISTANT, text, reasoning=reasoning)

    def seal(self) -> None:
        """The reply so far is whole, and no longer a draft."""
        self._draft = len(self.items)

    def add_calls(self, calls: Sequence[ToolCall]) -> None:
        self.items += calls
        self.seal()
        self._more.notify()

    def add_row(self, row: MessageRecord | NoteRecord) -> None:
        if isinstance(row, MessageRecord):
            self.add_message(row.attempt, row.seq, row.content)
        else:
            self.items += [MessageStart(row.attempt, row.seq), row]
            self.seal()
            self._more.notify()

    def add_message(self, attempt: int, seq: int, message: PromptMessage) -> None:
        """Add a message that is already stored."""
        if message.role is Role.TOOL:
            self.items += [MessageStart(attempt, seq), message]
        elif message.role is Role.ASSISTANT:
            self.items.append(MessageStart(attempt, seq))
            self.items += [Reasoning(message.reasoning)] if message.reasoning else []
            self.items += [message.text] if message.text else []
            self.items += message.tool_calls
        self.seal()
        self._more.notify()

    def finish(self, attempt: int, status: TurnStatus, outcome: Reply | Exception | None) -> None:
        reply, error = (outcome, None) if isinstance(outcome, Reply) else (None, outcome)
        self.end = EndEvent(Position(self.turn, attempt, END), status, reply, error)
        self.is_left = False
        self._ended.notify()
        self._more.notify()

    def leave(self) -> None:
        self.is_left = True
        self._ended.notify()
        self._more.notify()

    @property
    def is_closed(self) -> bool:
        return self.end is not None or self.is_left

    async def wait_for_end(self) -> None:
        """Return when the log has ended, or has been left."""
        if not self.is_closed:
            await self._ended.wait()
        else:
            await checkpoint()
