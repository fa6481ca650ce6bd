"""One open turn of this process, from its acceptance to its last commit."""

import logging
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import frame_of
from runtime.agent.loop import answer
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import SessionRuntimeError
from runtime.memory.composer import Composer
from runtime.memory.window import reach_of
from runtime.sessions import endings
from runtime.sessions.deadlock import held_up
from runtime.sessions.entries import SessionEntry
from runtime.sessions.journal import TurnJournal
from runtime.sessions.log import TurnLog
from runtime.sessions.request import TurnRequest
from runtime.storage.group_commit import Receipt
from runtime.storage.summary_writes import MoveCut
from runtime.storage.writes import End
from runtime.values.messages import NO_USAGE, PromptMessage, Reply, TurnStatus
from runtime.values.model import Completion
from runtime.values.records import Claim, SessionRecord, TurnRecord, now

if TYPE_CHECKING:
    from runtime.sessions.registry import SessionRegistry

logger = logging.getLogger("runtime")


class TurnRun:
    """Runs in the runtime's task group. Callers only watch its log."""

    # As last committed. Both are set once the turn is accepted.
    session: SessionRecord
    record: TurnRecord

    def __init__(
        self,
        registry: "SessionRegistry",
        entry: SessionEntry,
        claim: Claim,
        request: TurnRequest,
        acceptance: Receipt[TurnRecord],
    ) -> None:
        self.entry = entry
        self.claim = claim
        self.request = request
        self.acceptance = acceptance
        self.log = TurnLog(registry.limits.max_reply_bytes)
        # It stays false for a repeated request, whose turn is some other run's.
        self.accepted = False
        # Set from when the turn has loaded its history until it ends.
        self.journal: TurnJournal | None = None
        self.holds_up: tuple[Claim, ...] = ()
        self._registry = registry
        # Made only by a turn that has to queue.
        self._may_run: anyio.Event | None = None
        self._scope = anyio.CancelScope()
        self._stopped_as: TurnStatus | None = None
        self._deleted = False

    def observe(self, session: SessionRecord | None, open_turns: Sequence[TurnRecord]) -> None:
        """Follow what storage now says of the session. The database decides; we obey."""
        record = next((turn for turn in open_turns if turn.claim == self.claim), None)
        if session is not None and record is not None:
            self.session, self.record, self.accepted = session, record, True
            self.log.turn = record.number
            if record.cancel_requested:
                self.stop(TurnStatus.CANCELLED)
            elif record.status is TurnStatus.RUNNING and self._may_run is not None:
                self._may_run.set()
        elif self.accepted:
            self._deleted |= session is None or session.id != self.session.id
            self.stop(TurnStatus.INTERRUPTED)

    def stop(self, status: TurnStatus) -> None:
        """Stop working, and end as `status`. The first reason stands."""
        if self._stopped_as is None:
            self._stopped_as = status
            self._scope.cancel()

    async def run(self) -> None:
        outcome: Reply | Exception = endings.interrupted()
        status = TurnStatus.INTERRUPTED
        try:
            await self.acceptance.wait()
            if self.accepted:
                status, outcome = await self._end(await self._work())
        except SessionRuntimeError as error:
            outcome = error
        finally:
            # Released first, so that a caller who hears the end finds the room free.
            self._registry.release(self)
            self.journal = None  # A cycle would leave every turn to the garbage collector.
            if self.accepted:
                self.record = self.record._replace(status=status)
            self.log.finish(self.record.attempt if self.accepted else 0, status, outcome)

    async def _work(self) -> Completion | Exception | None:
        """Return the reply, the reason why there is none, or None if stopped."""
        token = held_up.set((*self.holds_up, self.claim))
        try:
            with self._scope, contain_cancellation():
                await checkpoint_if_cancelled()
                if self.record.status is not TurnStatus.RUNNING:
                    self._may_run = anyio.Event()
                    await self._may_run.wait()
                return await self._answer()
        except SessionRuntimeError as error:
            return error
        except Exception as error:
            logger.exception("Turn %d of %r failed", self.record.number, self.entry.key)
            return error
        finally:
            held_up.reset(token)
        return None

    async def _answer(self) -> Completion:
        registry, request, key = self._registry, self.request, self.entry.key
        agent = self.entry.agent = request.agent or await registry.agent_for(key)
        journal = TurnJournal(registry, self)
        if self.record.size > 1:
            await journal.resume()
        tail = await registry.load(self, reach_of(agent.memory))
        self.journal = journal

        frame = frame_of(agent, request.instructions)
        composer = Composer(frame, tail.turns, tail.marks, self.record.refused)
        _, cut, summary = composer.window
        if cut != tail.marks.cut:
            # Not awaited. If it is lost, the next turn makes a cut of its own.
            registry.submit(MoveCut(key, self.claim, cut, summary))
        if agent.recall is not None:
            asked, last = request.question.text, self.record.number - 1
            await registry.finder.recall(agent.recall, key, asked, composer, last)
        caller = registry.caller_for(key, self.session.id, request.priority)
        return await answer(agent, composer, caller, journal)

    async def _end(
        self, result: Completion | Exception | None
    ) -> tuple[TurnStatus, Reply | Exception]:
        message: PromptMessage | None
        finish_reason = failure = None
        if isinstance(result, Completion):
            status, message = TurnStatus.COMPLETED, result.message
            finish_reason = result.finish_reason
        else:
            status = self._stopped_as or TurnStatus.FAILED
            message = None if status is TurnStatus.INTERRUPTED else self.log.draft()
            if status is TurnStatus.FAILED and result is not None:
                failure = endings.to_failure(result)
        # From here the outcome is the commit's to decide.
        self._stopped_as = status
        usage = self.journal.unstored_usage if self.journal else NO_USAGE
        end = End(self.entry.key, self.claim, status, now(), message, usage, finish_reason, failure)

        record = await self._registry.submit(end).wait()
        if record is None and self._deleted:
            return TurnStatus.CANCELLED, endings.deleted()
        if record is None:
            return TurnStatus.INTERRUPTED, endings.interrupted()
        if status is TurnStatus.FAILED and isinstance(result, Exception):
            return status, result
        return status, endings.to_outcome(record, message.text if message else "")

    def wait_for_more(self) -> Awaitable[object]:
        return self.log.wait_for_more()

    async def wait_for_end(self) -> None:
        await self.log.wait_for_end()
