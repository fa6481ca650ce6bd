"""The handles of a reply that is on its way."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
from pydantic_core import to_json

from runtime.agent.agent import Agent, Handler
from runtime.agent.output import is_json, typed_output
from runtime.errors import ClosedError, InvalidInputError, StorageError
from runtime.pool.dispatcher import Dispatcher
from runtime.sessions import endings
from runtime.sessions.decisions import Decision
from runtime.sessions.follower import MergeWalk, TurnFollower
from runtime.sessions.log import TurnLog
from runtime.sessions.parts import Parts
from runtime.sessions.readers import EventReader, Feed, TextReader
from runtime.sessions.recipients import Recipient
from runtime.sessions.request import TurnRequest, check_agent
from runtime.sessions.run import TurnRun, blocked_claims
from runtime.sessions.source import TurnSource, feed_of
from runtime.sessions.stateless import StatelessRun
from runtime.validation import check_text
from runtime.values.events import EndEvent, Event, PendingCall, Position
from runtime.values.messages import Reply, TurnStatus

# How long a caller that leaves waits for the cancellation to be stored.
_CANCEL_TIMEOUT = 10.0


async def abandon_call(run: StatelessRun) -> None:
    """Cancel `run` if it is open, for a caller that may itself be cancelled."""
    if run.log.end is None:
        run.stop(TurnStatus.CANCELLED)
        with anyio.move_on_after(_CANCEL_TIMEOUT, shield=True):
            await run.wait_for_end()


async def abandon_turn(parts: Parts, source: TurnSource) -> None:
    """Cancel an open turn whose caller has left, unless it was we who made the caller leave."""
    if source.log.end is not None or source.lost_storage:
        return
    with anyio.move_on_after(_CANCEL_TIMEOUT, shield=True), suppress(ClosedError, StorageError):
        feed = source.feed
        if parts.registry.is_closing and isinstance(feed, TurnRun) and not feed.accepted:
            await feed.acceptance.settled()
        if not (parts.registry.is_closing and source.outlives_process):
            await source.cancel()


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
            return EventReader(self._watch(), Position(), self._own_end)
        if not isinstance(after, Position):
            after = Position.parse(after)
        if after.turn != self._feed.log.turn:
            raise InvalidInputError(f"`after` is a position in turn {after.turn}, not in this one.")
        return EventReader(self._watch(), after, self._own_end)

    def _own_end(self, end: EndEvent) -> EndEvent:
        return end

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    async def result(self) -> Reply:
        """Wait for the whole reply. Cancelling this wait cancels nothing else."""
        self._check_may_wait()
        await self._watch().wait_for_end()
        return self._reply()

    def _reply(self) -> Reply:
        end = self._feed.log.end
        assert end is not None
        if (reply := self._own_end(end).reply) is None:
            raise end.error or AssertionError
        return reply


class Turn(ReplyStream):
    """Watches a turn, whichever process runs it. Its reply is stored before the turn ends."""

    __slots__ = ("_recipient", "_request")
    _feed: TurnSource

    def __init__(
        self,
        parts: Parts,
        feed: TurnRun | TurnFollower | TurnSource,
        request: TurnRequest | None = None,
        recipient: Recipient | None = None,
    ) -> None:
        super().__init__(parts, feed if isinstance(feed, TurnSource) else TurnSource(parts, feed))
        self._request = request
        self._recipient = recipient

    def __repr__(self) -> str:
        return f"<Turn {self.number}, {self.status}>"

    def _check_may_wait(self) -> None:
        super()._check_may_wait()
        if self._feed.log.end is None:
            self._parts.registry.check_may_wait(self._feed.feed.session.key, self.number)

    @property
    def number(self) -> int:
        """Its place in the session, from 1."""
        return self._feed.feed.record.number

    @property
    def status(self) -> TurnStatus:
        """The status when this handle last heard of it."""
        return self._feed.feed.record.status

    @property
    def is_repeat(self) -> bool:
        """Whether delivering the reply is another's job, as far as this handle has heard."""
        return self._recipient is None or not self._recipient.delivers(self._feed.feed.record)

    @property
    def merged_into(self) -> int | None:
        """If it has ended as `merged`, the later turn that answers for it."""
        return self._feed.feed.record.merged_into if self.status is TurnStatus.MERGED else None

    def _own_end(self, end: EndEvent) -> EndEvent:
        if self.merged_into:
            return replace(end, merged_into=self.merged_into)
        if end.reply is None or not self.is_repeat:
            return end
        return replace(end, reply=replace(end.reply, is_repeat=True))

    async def result(self) -> Reply:
        """Wait for the whole reply. Cancelling this wait cancels nothing else.

        A merged turn has the reply, or the error, of the turn that answers for it.
        """
        self._check_may_wait()
        await self._watch().wait_for_end()
        turn = self
        if (number := self.merged_into) is not None:
            turn = Turn(self._parts, await self._find_answer(number), self._request)
        return await turn._typed(turn._reply())

    async def _find_answer(self, number: int) -> TurnRun | TurnFollower:
        """Follow `merged_into` from that turn, until one ends in another way.

        A caller who comes to a turn that another has passed waits for that one's answer. If each
        went on alone, a burst of n messages would cost n * n / 2 reads.
        """
        parts, session = self._parts, self._feed.feed.session
        # A turn's own code must check each wait for a deadlock, and a task must free its slot.
        goes_alone = blocked_claims.get() or parts.services.pool.called_from_task()
        walks = {} if goes_alone else parts.followers.walks
        walk, passed = MergeWalk(number), []
        try:
            while walk.answer is None:
                number = walk.reached
                if ahead := walks.get((session.id, number)):
                    await ahead.ended.wait()
                    walk.reached, walk.answer = ahead.reached, ahead.answer
                    continue
                walks[session.id, number] = walk
                passed.append(number)
                found = await parts.services.reader(session.key).turns(session.id, number, number)
                if not found:
                    raise endings.deleted()
                turn = Turn(parts, feed_of(parts, session, found[0]))
                turn._check_may_wait()
                await turn._watch().wait_for_end()
                if turn.merged_into is None:
                    walk.answer = turn._feed.feed
                else:
                    walk.reached = turn.merged_into
            return walk.answer
        finally:
            for number in passed:
                del walks[session.id, number]
            walk.ended.set()

    async def _typed(self, reply: Reply) -> Reply:
        request, feed = self._request, self._feed.feed
        if reply.output is not None:
            return reply
        # Storage keeps only the JSON, so a reply from an earlier run has no value yet.
        if request and request.output:
            if isinstance(typed := request.output.read(reply), Exception):
                raise typed
            return typed
        if isinstance(feed, TurnRun) or not is_json(reply.text):
            return reply
        agent = request.agent if request else None
        output = typed_output(
            (agent or await self._parts.services.agent_for(feed.session.key)).output
        )
        # The turn may be from before its agent had this type.
        return typed if output and isinstance(typed := output.read(reply), Reply) else reply

    async def cancel(self) -> None:
        """Cancel the turn if it is open, and wait until it has ended."""
        self._parts.services.check_thread()
        await self._feed.cancel()

    async def pending(self) -> list[PendingCall]:
        """Return the undecided calls once the turn waits for some, or `[]` once it has ended."""
        self._check_may_wait()
        source, watched = self._feed, self._watch()
        await source.refresh()
        while source.log.end is None:
            if isinstance(source.feed, TurnFollower) and source.feed.pending:
                return list(source.feed.pending)
            await watched.wait_for_more()
        return []

    async def approve(
        self,
        call_id: str,
        *,
        context: Any = None,
        agent: Agent | Handler | None = None,
        as_user: bool = False,
    ) -> None:
        """Let the pending call with this `id` run, with its stored arguments.

        The same decision twice does nothing, and a contrary one raises `ConflictError`. This
        process carries the turn on after its last decision, with `context` and `agent` if the
        turn was sent with those. With `as_user`, a call that only the host may decide on raises
        `NotAllowedError`.
        """
        await self._decide(Decision(call_id, "approved", "", False, as_user, context, agent))

    async def deny(
        self,
        call_id: str,
        reason: str = "",
        *,
        context: Any = None,
        agent: Agent | Handler | None = None,
        as_user: bool = False,
    ) -> None:
        """Refuse a pending call. The model is told the `reason`. The rest is as for `approve`."""
        reason = check_text("The reason", reason, self._parts.services.limits.max_message_bytes)
        await self._decide(Decision(call_id, "denied", reason, True, as_user, context, agent))

    async def answer(
        self,
        call_id: str,
        result: Any,
        *,
        is_error: bool = False,
        context: Any = None,
        agent: Agent | Handler | None = None,
        as_user: bool = False,
    ) -> None:
        """Give the result, as text or JSON, of a call that the client ran. See `approve`."""
        try:
            text = (
                result if isinstance(result, str) else to_json(result, inf_nan_mode="null").decode()
            )
        except ValueError:
            raise InvalidInputError(
                "The result must be a str, or a value that JSON can hold."
            ) from None
        text = check_text("The result", text, self._parts.services.limits.max_message_bytes)
        await self._decide(
            Decision(call_id, "answered", text, bool(is_error), as_user, context, agent)
        )

    async def _decide(self, decision: Decision) -> None:
        self._parts.registry.check_open()
        check_agent(decision.agent)
        if not isinstance(decision.call_id, str):
            raise InvalidInputError("Name the call by its id, as in `turn.approve(call.id)`.")
        await self._parts.decisions.make(self._feed.feed.session, self.number, decision)
        # The decision stands, so a failure to read it back must not look like its own.
        with suppress(ClosedError, StorageError):
            await self._feed.refresh()
