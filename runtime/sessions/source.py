"""Follow a turn by its session and number, whichever run has it, and also while none does."""

from collections.abc import Awaitable

from runtime.errors import StorageError
from runtime.sessions import endings
from runtime.sessions.follower import TurnFollower
from runtime.sessions.log import TurnLog
from runtime.sessions.parts import Parts
from runtime.sessions.run import TurnRun
from runtime.values.messages import TurnStatus
from runtime.values.records import SessionRecord, StoredTurn


def feed_of(parts: Parts, session: SessionRecord, turn: StoredTurn) -> TurnRun | TurnFollower:
    """The run that has the turn, if it is this process's. Otherwise a follower of its rows."""
    run = parts.registry.runs.get(turn.record.claim) if turn.record.claim else None
    if run and run.has_whole_log:
        return run
    retry = parts.retries.get(session.id, turn.record.number)
    return parts.followers.of(session, turn, retry)


class TurnSource:
    """Moves from a run that has left its turn to a follower, and from there to a run of ours."""

    __slots__ = ("_parts", "feed", "log", "lost_storage")

    def __init__(self, parts: Parts, feed: TurnRun | TurnFollower) -> None:
        self._parts = parts
        self._move_to(feed)
        # Whether a reader has been given a `StorageError`, though the turn may well go on.
        self.lost_storage = False

    def _move_to(self, feed: TurnRun | TurnFollower) -> None:
        self.feed = feed
        self.log: TurnLog = feed.log  # Not a property, since a reader asks for every token.

    @property
    def outlives_process(self) -> bool:
        if isinstance(self.feed, TurnRun) and not self.feed.accepted:
            return False
        record = self.feed.record
        return record.resume is not None or record.claim is None

    def wait_for_more(self) -> Awaitable[object]:
        feed = self.feed
        if isinstance(feed, TurnRun) and not feed.log.is_left:
            return feed.log.wait_for_more()  # This runs for every token, so it makes no coroutine.
        return self._follow()

    async def wait_for_end(self) -> None:
        while True:
            feed = self.feed
            if isinstance(feed, TurnRun) and not feed.log.is_left:
                await feed.log.wait_for_end()
            elif feed.log.end is None:
                await self._follow()
            if self.log.end is not None:
                return

    async def _follow(self) -> None:
        feed = self.feed
        # Also if another process has adopted the turn already, or the reader would hold up our
        # shutdown for as long as that runs it. A cancellation is worth the short wait.
        goes_on = self.outlives_process and not feed.record.cancel_requested
        if self._parts.registry.is_closing and (feed.log.is_left or goes_on):
            raise endings.left_open()
        try:
            if isinstance(feed, TurnRun):
                await self.refresh()
            else:
                await feed.wait_for_more()
                self._move_to_own_run()
        except StorageError:
            self.lost_storage = True
            raise

    async def refresh(self) -> None:
        """Read the turn again, unless a run of ours has it and so knows best."""
        feed, parts = self.feed, self._parts
        if isinstance(feed, TurnFollower):
            await feed.read()
            self._move_to_own_run()
        elif feed.log.is_left:
            number = feed.record.number
            found = await parts.services.reader(feed.session.key).turns(
                feed.session.id, number, number
            )
            if self.feed is not feed:
                return  # Another reader has moved us meanwhile.
            if found:
                self._move_to(feed_of(parts, feed.session, found[0]))
            elif feed.log.end is None:
                feed.record = feed.record._replace(status=TurnStatus.CANCELLED)
                feed.log.finish(feed.record.attempt, TurnStatus.CANCELLED, endings.deleted())

    def _move_to_own_run(self) -> None:
        """A run of ours gives text as it is written, which storage does not."""
        claim = self.feed.record.claim
        run = self._parts.registry.runs.get(claim) if claim and self.log.end is None else None
        if run and run.has_whole_log:
            self._move_to(run)

    async def cancel(self) -> None:
        """Cancel the turn if it is open, and wait until it has ended."""
        while self.log.end is None:
            feed = self.feed
            if isinstance(feed, TurnFollower):
                await feed.request_cancel()
                await self.wait_for_end()
            elif feed.log.is_left:
                await self.refresh()
            else:
                # If the run is already suspending the turn, the next pass cancels it in storage.
                feed.stop(TurnStatus.CANCELLED)
                await feed.log.wait_for_end()
