"""A turn's events, kept once. Readers follow with cursors, so a slow one holds nothing up."""

from collections.abc import Awaitable, Sequence
from typing import NamedTuple

import anyio

from runtime.errors import too_long
from runtime.validation import utf8_size
from runtime.values.events import END, EndEvent, Position
from runtime.values.messages import PromptMessage, Reply, Role, ToolCall, TurnStatus


class Begin(NamedTuple):
    """The items that follow belong to this message."""

    attempt: int
    message: int


class Thought(NamedTuple):
    text: str


# A `str` is a piece of text, and a `PromptMessage` a tool's result. Events are made on reading,
# so that the path of a token creates no object.
Item = str | Begin | Thought | ToolCall | PromptMessage


class TurnLog:
    """Also the `Draft` that a model writes its reply to."""

    __slots__ = (
        "_draft",
        "_ended",
        "_is_awaited",
        "_more",
        "_room",
        "end",
        "items",
        "max_bytes",
        "turn",
    )

    def __init__(self, max_bytes: int, turn: int = 0) -> None:
        self.turn = turn
        self.items: list[Item] = []
        self.end: EndEvent | None = None
        self.max_bytes = max_bytes
        self._room = max_bytes
        self._draft = 0
        self._more = anyio.Event()
        self._is_awaited = False
        self._ended: anyio.Event | None = None

    def begin(self, attempt: int, message: int) -> None:
        self.items.append(Begin(attempt, message))
        self.seal()

    def text(self, piece: str) -> None:
        # On the path of every token, so the usual case makes no call.
        self._room -= len(piece) if piece.isascii() else utf8_size(piece)
        if self._room < 0:
            raise too_long(self.max_bytes)
        self.items.append(piece)
        if self._is_awaited:
            self._wake()

    def reasoning(self, piece: str) -> None:
        self.text(piece)
        self.items[-1] = Thought(piece)

    @property
    def shown(self) -> bool:
        return len(self.items) > self._draft

    def draft(self) -> PromptMessage | None:
        """The reply so far, if there is any."""
        items = self.items[self._draft :]
        if not items:
            return None
        text = "".join(item for item in items if isinstance(item, str))
        reasoning = "".join(item.text for item in items if isinstance(item, Thought))
        return PromptMessage(Role.ASSISTANT, text, reasoning=reasoning)

    def seal(self) -> None:
        """The reply so far is whole, and no longer a draft."""
        self._draft = len(self.items)

    def add_calls(self, calls: Sequence[ToolCall]) -> None:
        self.items += calls
        self.seal()
        self._wake()

    def replay(self, attempt: int, seq: int, message: PromptMessage) -> None:
        """Add a message that is already stored."""
        if message.role is Role.TOOL:
            self.items += [Begin(attempt, seq), message]
        elif message.role is Role.ASSISTANT:
            self.items.append(Begin(attempt, seq))
            self.items += [Thought(message.reasoning)] if message.reasoning else []
            self.items += [message.text] if message.text else []
            self.items += message.tool_calls
        self.seal()
        self._wake()

    def finish(self, attempt: int, status: TurnStatus, outcome: Reply | Exception) -> None:
        reply, error = (outcome, None) if isinstance(outcome, Reply) else (None, outcome)
        self.end = EndEvent(Position(self.turn, attempt, END), status, reply, error)
        if self._ended is not None:
            self._ended.set()
        self._wake()

    def wait_for_more(self) -> Awaitable[object]:
        """Await this at once."""
        self._is_awaited = True
        return self._more.wait()

    async def wait_for_end(self) -> None:
        if self._ended is None:
            self._ended = anyio.Event()
            if self.end is not None:
                self._ended.set()
        await self._ended.wait()

    def _wake(self) -> None:
        if self._is_awaited:
            self._is_awaited = False
            self._more.set()
            # `anyio.Event()` would first ask which loop runs, which costs more than a token does.
            self._more = type(self._more)()
