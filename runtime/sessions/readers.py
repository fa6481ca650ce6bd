"""Cursors over a turn's log. They are plain iterators, so dropping one needs no clean-up."""

from collections.abc import Awaitable
from typing import Protocol, Self

from runtime.sessions.log import Item, MessageStart, Reasoning, TurnLog
from runtime.values.events import (
    Event,
    Position,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from runtime.values.messages import ToolCall


class Feed(Protocol):
    """Whatever fills a log."""

    @property
    def log(self) -> TurnLog: ...

    def wait_for_more(self) -> Awaitable[object]: ...

    async def wait_for_end(self) -> None: ...


class TextReader:
    """Gives the pieces of text, and then raises the turn's error if it has one."""

    __slots__ = ("_feed", "_index")

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._index = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        log = self._feed.log
        while True:
            while self._index < len(log.items):
                item = log.items[self._index]
                self._index += 1
                if isinstance(item, str):
                    return item
            if log.end is not None:
                raise log.end.error or StopAsyncIteration
            await self._feed.wait_for_more()


class EventReader:
    """Gives the events past `after`."""

    __slots__ = ("_after", "_at", "_feed", "_index")

    def __init__(self, feed: Feed, after: Position) -> None:
        self._feed = feed
        self._index = 0
        self._at = Position()
        self._after = after

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        log = self._feed.log
        while True:
            while self._index < len(log.items):
                self._index += 1
                if event := self._read(log.items[self._index - 1]):
                    self._after = event.position
                    return event
            if log.end is None:
                await self._feed.wait_for_more()
            elif self._after < log.end.position:
                self._after = log.end.position
                return log.end
            else:
                raise StopAsyncIteration

    def _read(self, item: Item) -> Event | None:
        """Step over `item`. Return its event, less any part that the reader already has."""
        if isinstance(item, MessageStart):
            self._at = Position(self._feed.log.turn, *item)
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
        return ToolResultEvent(position, item.tool_call_id or "", item.text, item.is_error)
