"""The only writer of conversations. It lives on the thread that opened the runtime."""

import contextvars
import secrets
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

from runtime.agent.agent import Agent, AgentFactory, has_summary_model, resolve_agent
from runtime.agent.caller import ModelCaller, ModelCallResources
from runtime.errors import ClosedError
from runtime.recall.finder import Finder, Meaning
from runtime.scheduler.admission import Admission
from runtime.sessions.entries import Entries
from runtime.sessions.heartbeat import Heartbeat
from runtime.sessions.request import TurnRequest
from runtime.sessions.run import TurnRun
from runtime.sessions.stateless import StatelessRun
from runtime.sessions.store import Tail, check_thread, extend_tail
from runtime.storage.accept import Accept, OnBusy, session_busy
from runtime.storage.base import Storage, Write, WriteOutcome
from runtime.storage.group_commit import GroupCommit, Receipt
from runtime.storage.restore import IfUnchanged
from runtime.storage.summary_writes import MoveCut
from runtime.storage.writes import AddStep, Append, End
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits, Priority
from runtime.values.messages import TurnStatus
from runtime.values.records import Claim, SessionRecord, now

if TYPE_CHECKING:
    from runtime.sessions.hot_tails import HotTails
    from runtime.sessions.relay import Relay

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RegistryStatistics:
    sessions: int
    peak_sessions: int
    open_turns: int
    loads: int
    evictions: int


class Summaries(Protocol):
    def after_cut(self, session: SessionRecord, agent: Agent | None) -> None: ...

    async def demand(self, session: SessionRecord) -> None: ...


class SessionRegistry:
    # Set once the summarizer, which needs the registry, has started.
    summaries: Summaries
    # Set where there is a Redis.
    relay: "Relay | None" = None
    hot_tails: "HotTails | None" = None

    def __init__(
        self,
        agent: Agent | AgentFactory,
        storage: Storage,
        limits: Limits,
        resources: ModelCallResources,
        tasks: TaskGroup,
    ) -> None:
        self.limits = limits
        self.process = secrets.randbits(63)
        self.entries = Entries(limits.max_sessions)
        self.runs: dict[Claim, TurnRun] = {}
        self.heartbeat = Heartbeat(self, storage)
        self.commits = GroupCommit(storage, self.process, self._on_commit, self.heartbeat.doubt)
        self.finder = Finder(storage, tasks, limits.max_indexed_passages)
        self._agent = agent
        self._storage = storage
        self.pool = resources.pool
        self._resources = resources
        self._stateless: set[StatelessRun] = set()
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self._thread = threading.get_ident()
        self._admission = Admission(limits)
        self._run_ids = count(1)
        self._loads = 0
        self._drained: anyio.Event | None = None
        self._closed = False

    def check_thread(self) -> None:
        check_thread(self._thread)

    @property
    def storage(self) -> Storage:
        """For reading. Writes go through `submit`."""
        self.check_thread()
        if self._closed:
            raise ClosedError
        return self._storage

    def submit(self, write: Write[T]) -> Receipt[T]:
        self.check_thread()
        return self.commits.submit(write)

    async def submit_all(self, writes: Iterable[Write[T]]) -> list[T]:
        return [await receipt.wait() for receipt in [self.submit(write) for write in writes]]

    def check_open(self) -> None:
        self.check_thread()
        if self._drained is not None:
            raise ClosedError

    def begin(self, key: SessionKey, request: TurnRequest) -> TurnRun:
        """Open a turn, or refuse. Nothing is awaited, so turns are numbered in order of call."""
        self.check_open()
        max_open = self.limits.max_pending_per_session
        # A repeat or an interruption adds nothing to the queue, so storage decides on those.
        queues = request.request_id is None and request.on_busy is not OnBusy.INTERRUPT
        if queues and (busy := self.entries.busy.get(key)) and len(busy.runs) >= max_open:
            raise session_busy(max_open)
        self._admission.check(key.tenant)
        entry = self.entries.acquire(key)
        self._admission.enter(key.tenant)

        claim = Claim(self.process, next(self._run_ids))
        accept = Accept(
            key,
            claim,
            request.question,
            request.metadata,
            request.request_id,
            request.on_busy,
            max_open,
            [run.claim for run in entry.runs],
            now(),
        )
        run = self.runs[claim] = TurnRun(self, entry, claim, request, self.commits.submit(accept))
        entry.runs.append(run)
        # A turn outlives its caller, so it must not hold on to that request's context.
        self._context.run(self._tasks.start_soon, run.run)
        self.heartbeat.watch()
        return run

    def find_open(self, key: SessionKey, request: TurnRequest) -> TurnRun | None:
        """The open turn of this process that `request` repeats."""
        entry = self.entries.busy.get(key)
        for run in entry.runs if entry and request.request_id is not None else ():
            first = run.request
            if run.accepted and (first.request_id, first.question) == (
                request.request_id,
                request.question,
            ):
                return run
        return None

    def release(self, run: TurnRun) -> None:
        entry = run.entry
        del self.runs[run.claim]
        entry.runs.remove(run)
        if not entry.runs:
            self.entries.release(entry)
        self._leave(entry.key.tenant)

    def begin_stateless(self, run: StatelessRun) -> None:
        self._admission.check(run.key.tenant)
        self._admission.enter(run.key.tenant)
        self._stateless.add(run)
        self._context.run(self._tasks.start_soon, run.run)

    def release_stateless(self, run: StatelessRun) -> None:
        self._stateless.remove(run)
        self._leave(run.key.tenant)

    def _leave(self, tenant: str) -> None:
        self._admission.leave(tenant)
        if self._drained is not None and not self._admission.total:
            self._drained.set()

    async def agent_for(self, key: SessionKey) -> Agent:
        return await resolve_agent(self._agent, key)

    def caller_for(self, key: SessionKey, session_id: int, priority: Priority) -> ModelCaller:
        return ModelCaller(self._resources, key.tenant, key.user, f"{session_id:016x}", priority)

    async def load(self, run: TurnRun, reach: int) -> Tail:
        """Bring the store up to the turn before `run`. Only a session's running turn loads."""
        store = run.entry.store
        known = store.snapshot().valid_for(run.session)
        if self.hot_tails is not None:
            known = await self.hot_tails.improve(known, run.session, run.record.number - 1)
        tail, read = await extend_tail(self._storage, known, run.record.number - 1, reach)
        if not tail.marks.are_those_of(run.session):
            tail = tail._replace(marks=await self._storage.marks(run.session.id))
        elif tail.marks.cut != run.session.cut:
            tail = tail._replace(marks=tail.marks._replace(cut=run.session.cut))
        # The session may have been deleted during the read, which would have stopped the run.
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._loads += read
        store.replace(tail)
        return tail

    def _on_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        self._obey(write, outcome)
        if (meaning := self.finder.meaning) is not None and meaning.is_on:
            self._index(meaning, write)
        if self.hot_tails is not None and outcome.dropped is not None:
            self.hot_tails.drop(outcome.dropped.id)
        # Last, so that whoever wakes finds the tail.
        if self.relay is not None:
            self.relay.committed(write, outcome)

    def _index(self, meaning: Meaning, write: Write[Any]) -> None:
        if isinstance(write, Append | IfUnchanged):
            meaning.changed(write.key)
        elif isinstance(write, End) and (run := self.runs.get(write.claim)):
            agent = run.entry.agent
            if agent and agent.recall and agent.recall.embeddings:
                meaning.changed(write.key, agent.recall.embeddings)

    def _obey(self, write: Write[Any], outcome: WriteOutcome) -> None:
        entry = self.entries.busy.get(write.key)
        session = outcome.session
        if session is None:
            self.finder.forget(write.key)
        if entry is None:
            if session is None:
                self.entries.discard(write.key)
            return
        if session is None:
            entry.store.clear()
        elif isinstance(write, End | AddStep | MoveCut) and outcome.result:
            self._follow(session, write, outcome.result)
        for run in entry.runs:
            run.observe(session, outcome.open_turns)

    def _follow(self, session: SessionRecord, write: End | AddStep | MoveCut, result: Any) -> None:
        run = self.runs.get(write.claim)
        # Only a load shortens the store, so a turn that never got that far must not add to it.
        if run is None or run.journal is None:
            return
        if isinstance(write, End):
            if past := run.journal.to_past(result, write.message):
                run.entry.store.add(session, past)
                if self.hot_tails is not None:
                    self.hot_tails.keep(run.entry.store.snapshot())
        elif isinstance(write, AddStep):
            run.journal.committed(write.message, result)
        elif run.entry.agent is not None and has_summary_model(run.entry.agent):
            self.summaries.after_cut(session, run.request.agent)

    async def wait_for_turns(self) -> None:
        """Refuse new turns, and wait until the open ones have ended."""
        self._drained = anyio.Event()
        if self._admission.total:
            await self._drained.wait()

    def interrupt_turns(self) -> None:
        for run in self.runs.values():
            run.stop(TurnStatus.INTERRUPTED)
        for call in self._stateless:
            call.stop(TurnStatus.INTERRUPTED)

    def close(self) -> None:
        self._closed = True
        self.commits.close()
        self.finder.close()
        self.entries.clear()

    def statistics(self) -> RegistryStatistics:
        entries = self.entries
        return RegistryStatistics(
            len(entries), entries.peak, len(self.runs), self._loads, entries.evictions
        )
