"""One open turn of this process, from its acceptance to its last commit.

`TurnRun.run` reads from top to bottom: wait for the acceptance, wait until the turn is the first
open one of its session, load the history, call the body, and commit the end.

    submitted ──▶ queued ──▶ running ──▶ ending ──▶ ended
        │           └──────────┴─▶ suspending ──▶ left: the turn stays open, with no claim
        └──▶ refused, or a repeat of another run's turn: `accepted` stays false

The first write is an `Accept`, or an `Adopt` or a `Decide` for a turn that another run has left. A
run leaves its turn when the turn must wait for a decision, when it is queued behind one that does,
and, if it can resume, when the runtime closes or storage fails.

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
- A later turn can ask this one to give way at any time. It does so before its next model call, and
  if it needs none it ends as usual.
- Several stops can come together. The first reason stands.
- A stop can come while a step is being committed. The run waits for that commit before it ends,
  so that it knows which messages the turn has.
- A commit can fail and still have landed. The `TurnWriter` writes it again, so the run may then
  find its claim gone, and must read how its turn ended. If the writer gives up, the run stops, and
  the `Reconciler` releases the claim. Readers get a `StorageError`, or follow a turn that goes on.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import AnyAgent, frame_of, with_mcp_tools
from runtime.agent.body import TurnSuspended
from runtime.agent.client_tools import with_client_tools
from runtime.concurrency.cancellation import contain_cancellation
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import SessionRuntimeError, StorageError
from runtime.memory.composer import Composer
from runtime.memory.window import reach_of
from runtime.metering.observers import Watch, within
from runtime.recall.finder import Finder
from runtime.sessions import endings
from runtime.sessions.cache import SessionCache
from runtime.sessions.context import RunningTurn
from runtime.sessions.journal import TurnJournal, TurnMerged
from runtime.sessions.log import rows_with_events
from runtime.sessions.observed import ObservedLog, log_for, turn_operation
from runtime.sessions.replacing import with_effects
from runtime.sessions.request import TurnRequest
from runtime.sessions.run_writes import RunEnded, RunMovedCut
from runtime.sessions.services import Services
from runtime.sessions.writer import TurnWriter
from runtime.storage.group_commit import Receipt
from runtime.storage.memory_writes import KeepEffects
from runtime.storage.resume_writes import CountAttempt, Suspend
from runtime.storage.writes import Inspect
from runtime.values.keys import SessionKey
from runtime.values.messages import (
    NO_USAGE,
    PromptMessage,
    Reply,
    TurnStatus,
    last_said,
    plain_text,
)
from runtime.values.model import Completion
from runtime.values.observing import Outcome
from runtime.values.progress import Note, NoteKind
from runtime.values.records import Claim, SessionRecord, StoredTurn, TurnRecord, now

logger = logging.getLogger("runtime")

# To detect deadlocks: the turns that cannot end before the current code does, which are its own
# and those whose tools sent it. It holds claims, since a pooled connection keeps a copy of this
# variable and would keep a run alive.
blocked_claims: ContextVar[tuple[Claim, ...]] = ContextVar("blocked_claims", default=())


_Ending = tuple[TurnStatus, Reply | Exception | None]

_FINAL_STOPS = (TurnStatus.CANCELLED, TurnStatus.MERGED)
# A burst is held back for this many times its `quiet` at most.
_MAX_QUIET_PERIODS = 5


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
        acceptance: Receipt[Any],
        watch: Watch[Outcome] | None = None,
    ) -> None:
        self.key = key
        self.claim = claim
        self.request = request
        self.acceptance = acceptance
        self.log = log_for(services, watch)
        self.accepted = False
        self._services = services
        self._cache = cache
        self._finder = finder
        # Both are set when the turn gets that far.
        self._agent: AnyAgent | None = None
        self._turn: RunningTurn | None = None
        self._changed = Wakeup()
        self._scope = anyio.CancelScope()
        self._stopped_as: TurnStatus | None = None
        self._deleted = False
        # Whether this run's attempt is among the turn's `deaths`, in advance.
        self._is_counted = False
        self._has_earlier_rows = False
        self._quiet = request.quiet
        self._writer = TurnWriter(services)

    async def run(self) -> None:
        ending: _Ending | None = TurnStatus.INTERRUPTED, endings.interrupted()
        try:
            first = await self.acceptance.wait()
            if self.accepted:
                self.request.blobs.clear()
                self._is_counted = first.resume is not None and first.status is TurnStatus.RUNNING
                with within(self._watch()):
                    result = await self._work()
                ending = await (self._suspend if self._must_suspend(result) else self._end)(result)
        except SessionRuntimeError as error:
            # The last commit failed. Whether or not it landed, a turn that can resume goes on.
            # One that was being suspended may go on too, so its readers must ask storage.
            may_go_on = self._can_resume or self._stopped_as is TurnStatus.QUEUED
            ending = None if may_go_on else (TurnStatus.INTERRUPTED, error)
        finally:
            self._turn = None  # A handle may keep the run, and should not keep the prompt too.
            if ending is None:
                self.log.leave()
            elif self.accepted:
                self.record = self.record._replace(status=ending[0])
                self.log.finish(self.record.attempt, *ending)
            else:
                self.log.finish(0, *ending)

    def _watch(self) -> Watch[Outcome] | None:
        if not isinstance(log := self.log, ObservedLog):
            return None
        if log.watch is None:
            operation = turn_operation(
                self._services, self.key, self.request, "resumed", is_asked=False
            )
            log.watch = self._services.observers.watch(operation)
        return log.watch

    def add_repeat(self, watch: Watch[Outcome]) -> None:
        """Tell the observers of a request that repeats this turn how it goes."""
        assert isinstance(self.log, ObservedLog)
        self.log.add_repeat(watch, self.record.status)

    @property
    def has_whole_log(self) -> bool:
        """Whether a reader who attaches now misses nothing, even if the run ends at once."""
        return self.accepted and (self._has_earlier_rows or self.record.size == 1)

    @property
    def _can_resume(self) -> bool:
        return self.accepted and self.record.resume is not None

    async def _work(self) -> Completion | Exception | None:
        """Return the reply, the reason why there is none, or None if the run was stopped."""
        token = blocked_claims.set((*self.request.blocks, self.claim))
        try:
            with self._scope, contain_cancellation():
                await checkpoint_if_cancelled()
                if self._quiet:
                    await self._wait_for_quiet()
                else:
                    await self._wait_until_first()
                if self._can_resume and not self._is_counted:
                    await self._count_attempt()
                agent = await self._services.agent_of_turn(self.key, self.request)
                agent = await with_mcp_tools(
                    agent, self._services.mcp, self.key, insist=self.record.size > 1
                )
                agent = self._agent = with_client_tools(agent, self.request.client_tools)
                self._turn = await self._prepare(agent)
                return await self._turn.run_body()
        except TurnMerged:
            self.stop(TurnStatus.MERGED)
        except (SessionRuntimeError, TurnSuspended) as error:
            return error
        except Exception as error:
            logger.exception("Turn %d of %r failed", self.record.number, self.key)
            return error
        finally:
            blocked_claims.reset(token)
        return None

    async def _wait_until_first(self) -> None:
        while self.record.status is not TurnStatus.RUNNING:
            await self._changed.wait()

    async def _wait_for_quiet(self) -> None:
        """Hold the turn back in case more comes. The time that it is queued counts too."""
        since, came_at = anyio.current_time(), now()
        await self._wait_until_first()
        # Only now have the earlier turns given way, and passed on when their burst began.
        burst_age = max(came_at - (self.record.burst_at or came_at), 0) / 1e6
        deadline = since + min(self._quiet, _MAX_QUIET_PERIODS * self._quiet - burst_age)
        with anyio.CancelScope(deadline=deadline):
            while self._quiet and not self.record.merged_into:
                await self._changed.wait()
        # Another process may have taken a message whose notice has not reached us yet.
        with suppress(StorageError):
            await self._services.submit(Inspect(self.key)).wait()

    async def _count_attempt(self) -> None:
        receipt = self._services.submit(CountAttempt(self.key, self.claim))
        with anyio.CancelScope(shield=True):  # A stop must know whether there is a count to undo.
            self._is_counted = await receipt.wait() is not None
        await checkpoint_if_cancelled()

    async def _prepare(self, agent: AnyAgent) -> RunningTurn:
        """Gather what the body needs: the steps of earlier attempts, the history and recall."""
        services, request, number = self._services, self.request, self.record.number
        earlier: StoredTurn | None = None
        if self.record.size > 1:
            for earlier in await services.turn_reads.of(self.session.key).turns(
                self.session.id, number, number
            ):
                for row in rows_with_events(earlier):
                    self.log.add_row(row)
        self._has_earlier_rows = True
        context = (await request.with_context(self.key)).context
        session = self.session
        tail = await self._cache.load(session, number - 1, agent, reach_of(agent.memory))
        marks = tail.marks
        if session.replaced:
            # Only now have the replaced turns ended, so that all their tools' results are stored.
            reader = services.turn_reads.of(self.key)
            marks = await with_effects(reader, session, marks, agent, number - 1)
            if marks is not tail.marks and marks.effects:
                # Not awaited. If it is lost, the next turn reads those turns again.
                services.submit(KeepEffects(self.key, self.claim, marks.effects.text))

        output = request.output_for(agent)
        frame = frame_of(agent, request.instructions, services.limits, output)
        composer = Composer(frame, tail.turns, marks, self.record.refused)
        _, cut, summary = composer.window
        if cut != tail.marks.cut:
            # Not awaited. If it is lost, the next turn makes a cut of its own.
            is_own = request.agent is not None or request.sampling is not None
            services.submit(
                RunMovedCut(self.key, self.claim, cut, summary, agent=agent, is_own_agent=is_own)
            )
        if agent.recall is not None:
            asked = plain_text(request.question)
            await self._finder.recall(agent.recall, self.key, asked, composer, number - 1)
        journal = TurnJournal(
            services, self.key, self.record, request.question, earlier, self.log, self._writer
        )
        return RunningTurn(
            services,
            self.session,
            self.record,
            request,
            agent,
            context,
            earlier,
            tail.turns,
            composer,
            journal,
        )

    def _must_suspend(self, result: Completion | Exception | None) -> bool:
        if isinstance(result, Completion) or self._stopped_as in _FINAL_STOPS:
            return False
        if isinstance(result, TurnSuspended) or self._stopped_as is TurnStatus.QUEUED:
            return True
        # An error can come together with a stop, and the stop's reason then stands.
        was_stopped = result is None or self._stopped_as is TurnStatus.INTERRUPTED
        return self._can_resume and (was_stopped or isinstance(result, StorageError))

    async def _suspend(self, result: Completion | Exception | None) -> _Ending | None:
        """Give up the claim. Return None, unless the turn was cancelled or deleted meanwhile."""
        self._stopped_as = TurnStatus.QUEUED
        turn = self._turn
        await self._writer.finish_steps()
        wait = result.wait if isinstance(result, TurnSuspended) else None
        lost_storage = isinstance(result, StorageError)
        if lost_storage:
            logger.warning("Turn %d of %r will resume: %s", self.record.number, self.key, result)
        suspend = Suspend(
            self.key,
            claim=self.claim,
            at=now(),
            options=self.request.stored_options(),
            usage=turn.journal.unstored_usage if turn else NO_USAGE,
            began=turn is not None or lost_storage,
            # A failure of storage counts, or a turn that it cannot hold would be tried for ever.
            uncount=self._is_counted and not lost_storage,
            wait=Note(NoteKind.WAIT, wait) if wait else None,
            wake_at=wait["expires_at"] if wait else None,
            state=turn.journal.take_state() if wait and turn else None,
        )
        record = await self._writer.store_last(suspend)
        if record is None:
            return await self._ending_without_claim(result)
        self.record = record
        return None if record.status.is_open else (record.status, endings.to_outcome(record, ""))

    async def _ending_without_claim(self, result: Completion | Exception | None) -> _Ending | None:
        if self._deleted:
            return TurnStatus.CANCELLED, endings.deleted()
        if self._can_resume or self._stopped_as is TurnStatus.QUEUED:
            return None  # Another run may have carried it on, so its readers must ask storage.
        # Our own write may have landed unheard, and a later turn can end this one itself.
        if self._writer.has_failed or self._turn is None or self.record.burst_at:
            number = self.record.number
            for stored in await self._services.turn_reads.of(self.key).turns(
                self.session.id, number, number
            ):
                record = stored.record
                if record.attempt == self.record.attempt and not record.status.is_open:
                    self.record = record
                    if record.status is TurnStatus.FAILED and isinstance(result, Exception):
                        return record.status, result
                    text = last_said([row.content for row in stored.messages])
                    return record.status, endings.to_outcome(record, text)
        return TurnStatus.INTERRUPTED, endings.interrupted()

    async def _end(self, result: Completion | Exception | None) -> _Ending | None:
        message: PromptMessage | None
        finish_reason = failure = None
        if isinstance(result, Completion):
            status, message = TurnStatus.COMPLETED, result.message
            finish_reason = result.finish_reason
        else:
            status = self._stopped_as or TurnStatus.FAILED
            message = self.log.draft()
            if status is TurnStatus.FAILED and result is not None:
                failure = endings.to_failure(result)
        # From here the outcome is the commit's to decide.
        self._stopped_as = status
        turn = self._turn
        transcript = (
            tuple(turn.journal.transcript) if await self._writer.finish_steps() and turn else None
        )
        if status is not TurnStatus.COMPLETED and any(each.tool_calls for each in transcript or ()):
            transcript = None  # Only the stored notes say which of its calls never started.
        state = turn.journal.take_state() if turn and status is TurnStatus.COMPLETED else None
        end = RunEnded(
            self.key,
            self.claim,
            status,
            now(),
            message,
            turn.journal.unstored_usage if turn else NO_USAGE,
            finish_reason,
            failure,
            turn.fit if turn else None,
            agent=self._agent,
            transcript=transcript,
            state=state,
            kept=turn.journal.stored_values if turn else (),
        )

        record = await self._writer.store_last(end)
        if record is None:
            return await self._ending_without_claim(result)
        self.record, status = record, record.status
        if status is TurnStatus.FAILED and isinstance(result, Exception):
            return status, result
        text = last_said([*turn.journal.transcript, message]) if turn and message else ""
        outcome = endings.to_outcome(record, text)
        if isinstance(outcome, Reply) and turn and turn.typed_output:
            outcome = turn.typed_output.read(outcome)
        return status, outcome

    def observe(self, session: SessionRecord | None, open_turns: Sequence[TurnRecord]) -> None:
        """Take in the session as a commit has just left it."""
        if not self.accepted and self.acceptance.is_settled:
            return  # If its first write failed and still landed, the claim will be released.
        record = next((turn for turn in open_turns if turn.claim == self.claim), None)
        if session is not None and record is not None:
            self.session, self.record, self.accepted = session, record, True
            self.log.turn = record.number
            if record.cancel_requested:
                self.stop(TurnStatus.CANCELLED)
            elif open_turns[0].status is TurnStatus.WAITING and self._can_wait_in_storage:
                self.stop(TurnStatus.QUEUED)
            elif record.merged_into:
                self._give_way()
            self._changed.notify()
        elif self.accepted:
            self._deleted |= session is None or session.id != self.session.id
            self.stop(TurnStatus.INTERRUPTED)

    def _give_way(self) -> None:
        """Stop now if that cuts nothing short, or else before the next model call."""
        if (turn := self._turn) is None:
            # With more rows, the body may first have a round of calls to finish.
            is_idle = self.record.size == 1
        else:
            turn.journal.gives_way = True
            is_idle = turn.only_awaits_slots and not self.log.shown
        if is_idle:
            self.stop(TurnStatus.MERGED)

    @property
    def _can_wait_in_storage(self) -> bool:
        return self.request.can_be_rebuilt(self._services.resume)

    def stop(self, status: TurnStatus) -> None:
        """Stop working, and end as `status`. `QUEUED` suspends the turn."""
        if self._stopped_as is None:
            self._stopped_as = status
            self._scope.cancel()

    def end_quiet(self) -> None:
        """The runtime is closing, and its grace is for answering."""
        self._quiet = 0.0
        self._changed.notify()

    def interrupt(self) -> None:
        """The runtime's grace is over."""
        self.stop(TurnStatus.INTERRUPTED)
        self._writer.stop_retrying()

    def hand_over(self) -> None:
        """Suspend a turn that can resume: after its current step, or at once if it has none."""
        if self._turn is None or self._turn.only_awaits_slots:
            self.stop(TurnStatus.QUEUED)
        else:
            self._turn.journal.is_handing_over = True
