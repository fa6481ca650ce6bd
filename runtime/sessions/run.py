"""One open turn of this process, from its acceptance to its last commit.

`TurnRun.run` reads from top to bottom: wait for the acceptance, wait until the turn is the first
open one of its session, load the history, call the body, and commit the end.

    submitted ──▶ queued ──▶ running ──▶ ending ──▶ ended
        └──▶ refused, or a repeat of another run's turn: `accepted` stays false

Invariants:

- The database decides. `record` and `session` are copies of what the latest commit showed. The
  registry passes each commit of the session to `observe`, which is how the run learns that it may
  start, that someone asked to cancel it, or that it has lost its claim.
- Every write carries the run's claim, and storage ignores one whose claim is gone. So a run that
  has not yet heard of its loss can waste work, but cannot store anything.
- `stop` cancels only the work. The end is always committed, and the log ends only after that, so
  nobody hears of a reply that is not stored.

Races:

- A stop can come while the reply is already whole. The reply wins, and the turn completes.
- Several stops can come together. The first reason stands.
- A stop can come while a step is being committed. The run waits for that commit before it ends,
  so that it knows which messages the turn has.
- A commit can fail and still have landed. The run then ends with a `StorageError`, and the
  `Reconciler` releases the claim if it is still there.
"""

import logging
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent, frame_of
from runtime.agent.loop import run_tool_loop
from runtime.concurrency.cancellation import contain_cancellation
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import SessionRuntimeError
from runtime.memory.composer import Composer
from runtime.memory.window import reach_of
from runtime.recall.finder import Finder
from runtime.sessions import endings
from runtime.sessions.cache import SessionCache
from runtime.sessions.context import RunningTurn
from runtime.sessions.log import TurnLog
from runtime.sessions.request import TurnRequest
from runtime.sessions.run_writes import RunEnded, RunMovedCut
from runtime.sessions.services import Services
from runtime.storage.group_commit import Receipt
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, PromptMessage, Reply, TurnStatus
from runtime.values.model import Completion
from runtime.values.records import Claim, SessionRecord, StoredTurn, TurnRecord, now

logger = logging.getLogger("runtime")

# The turns that cannot end before the current code does: its own, and those whose tools sent it.
# It holds claims and not runs, since a kept connection has a copy of its first turn's context.
blocked_claims: ContextVar[tuple[Claim, ...]] = ContextVar("blocked_claims", default=())


class TurnRun:
    """Runs in the runtime's task group. Callers only watch its log."""

    # As last committed. Both are set once the turn is accepted.
    session: SessionRecord
    record: TurnRecord

    def __init__(
        self,
        services: Services,
        cache: SessionCache,
        finder: Finder,
        key: SessionKey,
        claim: Claim,
        request: TurnRequest,
        acceptance: Receipt[TurnRecord],
    ) -> None:
        self.key = key
        self.claim = claim
        self.request = request
        self.acceptance = acceptance
        self.log = TurnLog(services.limits.max_reply_bytes)
        self.accepted = False
        self._services = services
        self._cache = cache
        self._finder = finder
        # Both are set when the turn gets that far.
        self._agent: Agent | None = None
        self._turn: RunningTurn | None = None
        self._changed = Wakeup()
        self._scope = anyio.CancelScope()
        self._stopped_as: TurnStatus | None = None
        self._deleted = False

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
            self._turn = None  # A handle may keep the run, and should not keep the prompt too.
            if self.accepted:
                self.record = self.record._replace(status=status)
            self.log.finish(self.record.attempt if self.accepted else 0, status, outcome)

    async def _work(self) -> Completion | Exception | None:
        """Return the reply, the reason why there is none, or None if the run was stopped."""
        token = blocked_claims.set((*self.request.blocks, self.claim))
        try:
            with self._scope, contain_cancellation():
                await checkpoint_if_cancelled()
                while self.record.status is not TurnStatus.RUNNING:
                    await self._changed.wait()
                agent = self._agent = self.request.agent or await self._services.agent_for(self.key)
                self._turn = await self._prepare(agent)
                return await run_tool_loop(agent, self._turn)
        except SessionRuntimeError as error:
            return error
        except Exception as error:
            logger.exception("Turn %d of %r failed", self.record.number, self.key)
            return error
        finally:
            blocked_claims.reset(token)
        return None

    async def _prepare(self, agent: Agent) -> RunningTurn:
        """Gather what the body needs: the steps of earlier attempts, the history and recall."""
        services, request, number = self._services, self.request, self.record.number
        earlier: StoredTurn | None = None
        if self.record.size > 1:
            for earlier in await services.storage.turns(self.session.id, number, number):
                self.log.add_stored(earlier.messages)
        tail = await self._cache.load(self.session, number - 1, agent, reach_of(agent.memory))

        frame = frame_of(agent, request.instructions)
        composer = Composer(frame, tail.turns, tail.marks, self.record.refused)
        _, cut, summary = composer.window
        if cut != tail.marks.cut:
            # Not awaited. If it is lost, the next turn makes a cut of its own.
            is_own = request.agent is not None
            services.submit(
                RunMovedCut(self.key, self.claim, cut, summary, agent=agent, is_own_agent=is_own)
            )
        if agent.recall is not None:
            asked = request.question.text
            await self._finder.recall(agent.recall, self.key, asked, composer, number - 1)
        return RunningTurn(
            services, self.session, self.record, self.claim, request, earlier, composer, self.log
        )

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
        turn = self._turn
        end = RunEnded(
            self.key,
            self.claim,
            status,
            now(),
            message,
            turn.unstored_usage if turn else NO_USAGE,
            finish_reason,
            failure,
            agent=self._agent,
            transcript=await turn.settle() if turn else None,
        )

        record = await self._services.submit(end).wait()
        if record is None and self._deleted:
            return TurnStatus.CANCELLED, endings.deleted()
        if record is None:
            return TurnStatus.INTERRUPTED, endings.interrupted()
        if status is TurnStatus.FAILED and isinstance(result, Exception):
            return status, result
        return status, endings.to_outcome(record, message.text if message else "")

    def observe(self, session: SessionRecord | None, open_turns: Sequence[TurnRecord]) -> None:
        """Take in the session as a commit has just left it."""
        record = next((turn for turn in open_turns if turn.claim == self.claim), None)
        if session is not None and record is not None:
            self.session, self.record, self.accepted = session, record, True
            self.log.turn = record.number
            if record.cancel_requested:
                self.stop(TurnStatus.CANCELLED)
            self._changed.notify()
        elif self.accepted:
            self._deleted |= session is None or session.id != self.session.id
            self.stop(TurnStatus.INTERRUPTED)

    def stop(self, status: TurnStatus) -> None:
        """Stop working, and end as `status`."""
        if self._stopped_as is None:
            self._stopped_as = status
            self._scope.cancel()

    def wait_for_more(self) -> Awaitable[object]:
        return self.log.wait_for_more()

    async def wait_for_end(self) -> None:
        await self.log.wait_for_end()
