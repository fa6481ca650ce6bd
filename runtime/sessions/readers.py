"""Cursors over a turn's log. They are plain iterators, so dropping one needs no clean-up.

A turn that is suspended goes on in another log, which starts again from the stored rows. A reader
that finds a new log skips to its own position in it.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, Self

from runtime.sessions.log import Item, MessageStart, Reasoning, TurnLog
from runtime.values.events import (
    DecisionEvent,
    EndEvent,
    Event,
    Position,
    ReasoningEvent,
    RestartEvent,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    WaitingEvent,
)
from runtime.values.messages import ToolCall
from runtime.values.progress import NoteKind, calls_of_wait
from runtime.values.records import NoteRecord


class Feed(Protocol):
    """Whatever fills a log. After a wait, `log` may be another one."""

    @property
    def log(self) -> TurnLog: ...

    def wait_for_more(self) -> Awaitable[object]: ...

    async def wait_for_end(self) -> None: ...


class EventReader:
    """Gives the events past `after`. `own_end` makes the last one this reader's own."""

    __slots__ = ("_after", "_at", "_feed", "_index", "_log", "_own_end")

    def __init__(
        self, feed: Feed, after: Position, own_end: Callable[[EndEvent], EndEvent] | None = None
    ) -> None:
        self._own_end = own_end
        self._feed = feed
        self._log = feed.log
        self._index = 0
        self._at = Position()
        self._after = after

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := self.next_ready()) is None:
            if self._log.end is not None:
                raise StopAsyncIteration
            await self._feed.wait_for_more()
        return event

    def next_ready(self) -> Event | None:
        """The next event, if the log has one now."""
        if (log := self._feed.log) is not self._log:
            self._log, self._index = log, 0
        while self._index < len(log.items):
            self._index += 1
            if event := self._read(log.items[self._index - 1]):
                self._after = event.position
                return event
        if log.end is None or self._after >= log.end.position:
            return None
        self._after = log.end.position
        return self._own_end(log.end) if self._own_end else log.end

    def skip(self, items: Sequence[Item]) -> list[Event]:
        """Before the first read, move past the start of some log. Return its events."""
        events = []
        for item in items:
            if event := self._read(item):
                self._after = event.position
                events.append(event)
        return events

    def _read(self, item: Item) -> Event | None:
        """Step over `item`. Return its event, less any part that the reader already has."""
        if isinstance(item, MessageStart):
            self._at = Position(self._log.turn, *item)
            return None
        where, offset, reasoning = self._at[:3], self._at.offset, self._at.reasoning
        if where < self._after[:3]:
            return None
        seen = self._after if where == self._after[:3] else Position()
        if isinstance(item, Reasoning):
            self._at = Position(*where, offset, reasoning + len(item.text))
            text = item.text[max(seen.reasoning - reasoning, 0) :]
            return ReasoningEvent(self._at._replace(offset=seen.offset), text) if text else None

        end = offset + (len(item) if isinstance(item, str) else 1)
        self._at = Position(*where, end, reasoning)
        if end <= seen.offset:
            return None
        position = Position(*where, end, seen.reasoning)
        if isinstance(item, str):
            return TextEvent(position, item[max(seen.offset - offset, 0) :])
        if isinstance(item, ToolCall):
            return ToolCallEvent(position, item)
        if isinstance(item, NoteRecord):
            return _event_of_note(position, item)
        return ToolResultEvent(position, item.tool_call_id or "", item.text, item.is_error)


def _event_of_note(position: Position, note: NoteRecord) -> Event:
    if note.kind == NoteKind.WAIT:
        return WaitingEvent(position, calls_of_wait(note))
    if note.kind == NoteKind.DECISION:
        return DecisionEvent(position, note.data["id"], note.data["decision"])
    return RestartEvent(position)


class TextReader:
    """Gives the pieces of text, and then raises the turn's error if it has one.

    It reads the log directly, which makes no object for a piece, until the turn is suspended.
    """

    __slots__ = ("_across_runs", "_feed", "_index", "_log")

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._log = feed.log
        self._index = 0
        self._across_runs: _TextAcrossRuns | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        log = self._log
        items = log.items
        while self._across_runs is None:
            if (index := self._index) < len(items):
                item = items[index]
                if isinstance(item, str):
                    self._index = index + 1
                    return item
                if isinstance(item, NoteRecord):
                    self._across_runs = _TextAcrossRuns(self._feed, items[:index])
                else:
                    self._index = index + 1
            elif self._feed.log is not log:
                self._across_runs = _TextAcrossRuns(self._feed, items[:index])
            elif log.end is not None:
                raise log.end.error or StopAsyncIteration
            else:
                await self._feed.wait_for_more()
        return await self._across_runs.next_piece()


class _TextAcrossRuns:
    """Text cannot be taken back, so this makes the best of a message that is written again.

    If the new message begins with what the reader already has, the reader gets only the rest.
    Otherwise it gets a blank line and the whole new message.
    """

    def __init__(self, feed: Feed, already_read: Sequence[Item]) -> None:
        self._events = EventReader(feed, Position())
        # What the reader has of the current message.
        self._given: list[str] = []
        # After a restart, the text that the reader has, and how much of it has come again.
        self._discarded = ""
        self._matched = 0
        self._pieces: deque[str] = deque()
        self._end: EndEvent | None = None
        for event in self._events.skip(already_read):
            self._take(event)
        self._pieces.clear()

    async def next_piece(self) -> str:
        while not self._pieces:
            if self._end is not None:
                raise self._end.error or StopAsyncIteration
            self._take(await anext(self._events))
        return self._pieces.popleft()

    def _take(self, event: Event) -> None:
        if isinstance(event, TextEvent):
            self._take_text(event.text)
        elif isinstance(event, RestartEvent):
            self._discarded, self._matched = "".join(self._given), 0
        elif isinstance(event, ToolCallEvent | EndEvent):
            if self._discarded and self._matched:
                self._start_again("")
            self._given, self._discarded = [], ""
            self._end = event if isinstance(event, EndEvent) else None

    def _take_text(self, text: str) -> None:
        if self._discarded:
            expected = self._discarded[self._matched : self._matched + len(text)]
            if not text.startswith(expected):
                self._start_again(text)
                return
            self._matched += len(expected)
            if self._matched == len(self._discarded):
                self._discarded = ""
            text = text[len(expected) :]
        if text:
            self._given.append(text)
            self._pieces.append(text)

    def _start_again(self, text: str) -> None:
        text = self._discarded[: self._matched] + text
        self._given, self._discarded = [text], ""
        self._pieces.append(f"\n\n{text}")
