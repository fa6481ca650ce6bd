"""The handle of a turn."""

from collections.abc import AsyncIterator

from runtime.sessions.readers import EventReader, TextReader
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.replay import Replay
from runtime.sessions.run import TurnRun
from runtime.values.events import Event, Position
from runtime.values.messages import Reply, TurnStatus


class Turn:
    """Watches a turn. Any number of readers can follow it, each from the start."""

    __slots__ = ("_feed", "_registry")

    def __init__(self, registry: SessionRegistry, feed: TurnRun | Replay) -> None:
        self._registry = registry
        self._feed = feed

    def __repr__(self) -> str:
        return f"<Turn {self.number}, {self.status}>"

    @property
    def number(self) -> int:
        """Its place in the session, from 1."""
        return self._feed.record.number

    @property
    def status(self) -> TurnStatus:
        """The status when this handle last heard of it."""
        return self._feed.record.status

    def text(self) -> AsyncIterator[str]:
        """Give the reply's text in pieces. At the end, raise whatever `result` would."""
        self._registry.check_thread()
        return TextReader(self._feed)

    def events(self, after: Position | str | None = None) -> AsyncIterator[Event]:
        """Give the events past the position `after`. The last is an `EndEvent`, even on failure."""
        self._registry.check_thread()
        if not isinstance(after, Position):
            after = Position() if after is None else Position.parse(after)
        return EventReader(self._feed, after)

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    async def result(self) -> Reply:
        """Wait for the reply, which is stored by then. Cancelling the wait leaves the turn be."""
        self._registry.check_thread()
        await self._feed.wait_for_end()
        end = self._feed.log.end
        assert end is not None
        if end.reply is None:
            raise end.error or AssertionError
        return end.reply

    async def cancel(self) -> None:
        """Cancel the turn if it is open, and wait until it has ended."""
        self._registry.check_thread()
        await self._feed.cancel()
