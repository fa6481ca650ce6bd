"""The handles of a reply that is on its way."""

from collections.abc import AsyncIterator

import anyio

from runtime.errors import InvalidInputError
from runtime.pool.dispatcher import Dispatcher
from runtime.sessions.follower import TurnFollower
from runtime.sessions.log import TurnLog
from runtime.sessions.parts import Parts
from runtime.sessions.readers import EventReader, Feed, TextReader
from runtime.sessions.run import TurnRun
from runtime.sessions.stateless import StatelessRun
from runtime.values.events import Event, Position
from runtime.values.messages import Reply, TurnStatus

# How long a caller that leaves waits for the cancellation to be stored.
_CANCEL_TIMEOUT = 10.0


async def abandon(run: TurnRun | StatelessRun) -> None:
    """Cancel `run` if it is open, for a caller that may itself be cancelled."""
    if run.log.end is None:
        run.stop(TurnStatus.CANCELLED)
        with anyio.move_on_after(_CANCEL_TIMEOUT, shield=True):
            await run.wait_for_end()


class _SlotFreeFeed:
    """A feed whose reader, if it is a pool task, frees its slot for the reply that it awaits."""

    __slots__ = ("_feed", "_pool")

    def __init__(self, pool: Dispatcher, feed: Feed) -> None:
        self._pool = pool
        self._feed = feed

    @property
    def log(self) -> TurnLog:
        return self._feed.log

    async def wait_for_more(self) -> None:
        async with self._pool.slot_released():
            await self._feed.wait_for_more()

    async def wait_for_end(self) -> None:
        async with self._pool.slot_released():
            await self._feed.wait_for_end()


class ReplyStream:
    """A reply on its way. Any number of readers can follow it, each from the start."""

    __slots__ = ("_feed", "_parts")

    def __init__(self, parts: Parts, feed: Feed) -> None:
        self._parts = parts
        self._feed = feed

    def _check_may_wait(self) -> None:
        self._parts.services.check_thread()

    def _watch(self) -> Feed:
        pool = self._parts.services.pool
        return _SlotFreeFeed(pool, self._feed) if pool.called_from_task() else self._feed

    def text(self) -> AsyncIterator[str]:
        """Give the reply's text in pieces. At the end, raise whatever `result` would."""
        self._check_may_wait()
        return TextReader(self._watch())

    def events(self, after: Position | str | None = None) -> AsyncIterator[Event]:
        """Give the events past the position `after`. The last is an `EndEvent`, even on failure."""
        self._check_may_wait()
        if after is None:
            return EventReader(self._watch(), Position())
        if not isinstance(after, Position):
            after = Position.parse(after)
        if after.turn != self._feed.log.turn:
            raise InvalidInputError(f"`after` is a position in turn {after.turn}, not in this one.")
        return EventReader(self._watch(), after)

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    async def result(self) -> Reply:
        """Wait for the whole reply. Cancelling this wait cancels nothing else."""
        self._check_may_wait()
        await self._watch().wait_for_end()
        end = self._feed.log.end
        assert end is not None
        if end.reply is None:
            raise end.error or AssertionError
        return end.reply


class Turn(ReplyStream):
    """Watches a turn. Its reply is stored before anyone hears that it is whole."""

    __slots__ = ()
    _feed: TurnRun | TurnFollower

    def __repr__(self) -> str:
        return f"<Turn {self.number}, {self.status}>"

    def _check_may_wait(self) -> None:
        super()._check_may_wait()
        if self._feed.log.end is None:
            self._parts.registry.check_may_wait(self._feed.session.key, self.number)

    @property
    def number(self) -> int:
        """Its place in the session, from 1."""
        return self._feed.record.number

    @property
    def status(self) -> TurnStatus:
        """The status when this handle last heard of it."""
        return self._feed.record.status

    async def cancel(self) -> None:
        """Cancel the turn if it is open, and wait until it has ended."""
        self._parts.services.check_thread()
        if isinstance(self._feed, TurnFollower):
            await self._feed.request_cancel()
        else:
            self._feed.stop(TurnStatus.CANCELLED)
        await self._feed.wait_for_end()
