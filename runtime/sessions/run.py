"""One open turn of this process, from its acceptance to its last commit."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import anyio

from runtime.agent.agent import frame_of
from runtime.agent.loop import answer
from runtime.memory.composer import Composer
from runtime.sessions import endings
from runtime.sessions.entries import SessionEntry
from runtime.sessions.log import TurnLog
from runtime.sessions.request import TurnRequest
from runtime.storage.group_commit import Receipt
from runtime.storage.summary_writes import MoveCut
from runtime.storage.writes import End
from runtime.values.cancellation import contain_cancellation
from runtime.values.errors import SessionRuntimeError
from runtime.values.messages import PromptMessage, Reply, TurnStatus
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
        self.acceptance = acceptance
        self.log = TurnLog(registry.limits.max_reply_bytes)
        self.messages: list[PromptMessage] = [request.question]
        self.accepted = False
        self.loaded = False
        self._registry = registry
        self.request = request
        self._may_run = anyio.Event()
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
            elif record.status is TurnStatus.RUNNING:
                self._may_run.set()
        elif self.accepted:
            self._deleted |= session is None or session.id != self.session.id
            if self._stopped_as is None:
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
            status, outcome = await self._end(await self._work())
        except SessionRuntimeError as error:
            outcome = error
        finally:
            # Released first, so that a caller who hears the end finds the room free.
            self._registry.release(self)
            if self.accepted:
                self.record = self.record._replace(status=status)
            self.log.finish(self.record.attempt if self.accepted else 0, status, outcome)

    async def _work(self) -> Completion | Exception | None:
        """Return the reply, the reason why there is none, or None if stopped."""
        with self._scope:
            try:
                await self._may_run.wait()
                with contain_cancellation():
                    return await self._answer()
            except SessionRuntimeError as error:
                return error
            except Exception as error:
                logger.exception("Turn %d of %r failed", self.record.number, self.entry.key)
                return error
        return None

    async def _answer(self) -> Completion:
        registry, request = self._registry, self.request
        agent = self.entry.agent = request.agent or await registry.agent_for(self.entry.key)
        tail = await registry.load(self, agent.memory.reach)
        frame = frame_of(agent, request.instructions)
        composer = Composer(frame, tail.turns, tail.marks, self.record.refused)
        _, cut, summary = composer.window
        if cut != tail.marks.cut:
            # Not awaited. If it is lost, the next turn makes a cut of its own.
            registry.submit(MoveCut(self.entry.key, self.claim, cut, summary))
        self.log.begin(self.record.attempt, self.record.size)
        caller = registry.caller_for(self.entry.key, self.session.id, request.priority)
        return await answer(agent, composer, self.messages, caller, self.log)

    async def _end(
        self, result: Completion | Exception | None
    ) -> tuple[TurnStatus, Reply | Exception]:
        if isinstance(result, Completion):
            end = self._ending(TurnStatus.COMPLETED, result.message, result)
        elif self._stopped_as is TurnStatus.INTERRUPTED:
            end = self._ending(TurnStatus.INTERRUPTED, None, None)
        elif self._stopped_as is TurnStatus.CANCELLED:
            end = self._ending(TurnStatus.CANCELLED, self.log.draft(), None)
        else:
            end = self._ending(TurnStatus.FAILED, self.log.draft(), result)
        # From here the outcome is the commit's to decide.
        self._stopped_as = end.status

        record = await self._registry.submit(end).wait()
        if record is None:
            if self._deleted:
                return TurnStatus.CANCELLED, endings.deleted()
            return TurnStatus.INTERRUPTED, endings.interrupted()
        if record.status is TurnStatus.FAILED and isinstance(result, Exception):
            return record.status, result
        return record.status, endings.to_outcome(record, end.message.text if end.message else "")

    def _ending(
        self,
        status: TurnStatus,
        message: PromptMessage | None,
        result: Completion | Exception | None,
    ) -> End:
        key = self.entry.key
        if isinstance(result, Completion):
            return End(key, self.claim, status, now(), message, result.usage, result.finish_reason)
        failure = None if result is None else endings.to_failure(result)
        return End(key, self.claim, status, now(), message, failure=failure)

    async def wait_for_more(self) -> None:
        await self.log.wait_for_more()

    async def wait_for_end(self) -> None:
        await self.log.wait_for_end()
