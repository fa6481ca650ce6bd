"""The actor that decides which sessions are summarized, and when to try again."""

import logging
import random
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from runtime.actors.actor import Actor
from runtime.actors.ref import ActorRef
from runtime.actors.supervisor import Supervisor
from runtime.agent.agent import Agent, has_summary_model
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ClosedError, InvalidInputError, OverloadedError, StorageError
from runtime.jobs.leases import Leases
from runtime.jobs.summarize import due_cut, summarize
from runtime.memory.kinds import RollingSummary
from runtime.sessions.run_writes import RunMovedCut
from runtime.sessions.services import Services
from runtime.storage.base import Scan, Write, WriteOutcome
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

logger = logging.getLogger("runtime")

SWEEP_INTERVAL = 60.0
SWEEP_SIZE = 1000
SWEEP_AT_ONCE = 16
# Past these a session is left to the sweep.
MAX_JOBS = 1000
MAX_JOBS_OF_TENANT = 500
# Longer waits are left to the sweep.
MAX_TIMED_BACKOFF = 32.0
MAX_BACKOFF = 3600.0
MAX_RESTING = 100_000
# How often a caller looks at a summary that another process is writing.
LEASE_POLL = 0.25


class Due(NamedTuple):
    session: SessionRecord
    # The agent of the turn that made the cut, if it was not the runtime's.
    agent: Agent | None = None
    # A caller waits for it, so it covers the cut that is due and does not back off.
    demanded: bool = False


@dataclass(slots=True)
class Attempt:
    due: Due
    ended: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = field(default_factory=ClosedError)


@dataclass(slots=True)
class _Job:
    """One session's attempts. The next one takes in everything that falls due meanwhile."""

    next: Attempt | None


class _Rest(NamedTuple):
    """The sweep passes over a session until then."""

    until: float = 0.0
    backoff: float = 0.5


class Summarizer(Actor[Due | None, Attempt | None]):
    """The work runs in `tasks`, so a slow model holds up no other session. None is a sweep."""

    def __init__(
        self, services: Services, leases: Leases, tasks: TaskGroup, may_be_needed: bool
    ) -> None:
        self._services = services
        self._leases = leases
        self._tasks = tasks
        self._jobs: dict[int, _Job] = {}
        self._by_tenant: Counter[str] = Counter()
        self._may_be_needed = may_be_needed
        self._resting: OrderedDict[int, _Rest] = OrderedDict()
        self._sweeping = False
        self._swept_to: SessionKey | None = None

    async def on_start(self) -> None:
        if self._may_be_needed:
            self.ref.tell_nowait(None)
            self.ref.every(SWEEP_INTERVAL, None)

    async def receive(self, due: Due | None) -> Attempt | None:
        if due is None:
            if not self._sweeping:
                self._sweeping = True
                self._tasks.start_soon(self._sweep)
            return None
        tenant = due.session.key.tenant
        job = self._jobs.get(due.session.id)
        if job is None:
            if len(self._jobs) >= MAX_JOBS or self._by_tenant[tenant] >= MAX_JOBS_OF_TENANT:
                return None
            job = self._jobs[due.session.id] = _Job(Attempt(due))
            self._by_tenant[tenant] += 1
            self._tasks.start_soon(self._work, job, due.session)
        elif job.next is None:
            job.next = Attempt(due)
        elif due.demanded or not job.next.due.demanded:
            job.next.due = due
        return job.next

    async def _work(self, job: _Job, session: SessionRecord) -> None:
        try:
            while (attempt := job.next) is not None:
                job.next = None
                await self._run(attempt)
                if attempt.error and not attempt.due.demanded:
                    logger.warning("A summary of %r failed: %r", session.key, attempt.error)
                    self._try_later(attempt.due)
        finally:
            del self._jobs[session.id]
            self._by_tenant -= Counter([session.key.tenant])
            if job.next is not None:
                job.next.ended.set()

    def _try_later(self, due: Due) -> None:
        """A session that waits holds no job, so one tenant's bad key stalls no other tenant."""
        rest = self._resting.get(due.session.id, _Rest())
        if rest.until > anyio.current_time():
            return  # An earlier failure has seen to it.
        backoff = min(2 * rest.backoff, MAX_BACKOFF)
        self._rest(due.session.id, backoff)
        if backoff <= MAX_TIMED_BACKOFF:
            with suppress(ClosedError):
                self.ref.after(backoff * random.uniform(1.01, 1.2), due)

    def _rest(self, session_id: int, seconds: float) -> None:
        self._resting[session_id] = _Rest(anyio.current_time() + seconds, seconds)
        if len(self._resting) > MAX_RESTING:
            self._resting.popitem(last=False)

    async def _run(self, attempt: Attempt) -> None:
        try:
            with contain_cancellation():
                await self._summarize(attempt.due)
            attempt.error = None
        except Exception as error:
            attempt.error = error
        finally:
            attempt.ended.set()

    async def _summarize(self, due: Due) -> None:
        services = self._services
        memory = (due.agent or await services.agent_for(due.session.key)).memory
        if not isinstance(memory, RollingSummary) or memory.model is None:
            if due.demanded:
                raise InvalidInputError(
                    "No model writes this session's summaries. "
                    "Give its Agent memory=RollingSummary(model=...)."
                )
            self._rest(due.session.id, MAX_BACKOFF)
            return
        last = None
        while (session := await services.storage.session(due.session.key)) is not None:
            if session.id != due.session.id:
                break
            if last is None:
                last = await due_cut(services, session, memory) if due.demanded else session.cut
            if session.latest_summary >= last:
                break
            async with self._leases.hold(f"summary:{session.id}") as lease:
                if lease is not None:
                    await summarize(services, session, memory, memory.model, last)
                    break
            if not due.demanded:
                self._try_later(due)
                return
            await anyio.sleep(LEASE_POLL)
        self._resting.pop(due.session.id, None)

    async def _sweep(self) -> None:
        """Take up the next sessions that are behind, in memory or not."""
        try:
            scan = Scan(after=self._swept_to, limit=SWEEP_SIZE, behind=True)
            behind = await self._services.storage.scan(scan)
            self._swept_to = behind[-1].key if len(behind) == SWEEP_SIZE else None
            todo = (
                session
                for session in behind
                if session.id not in self._jobs
                and self._resting.get(session.id, _Rest()).until <= anyio.current_time()
            )

            async def take_up() -> None:
                for session in todo:
                    with suppress(ClosedError):
                        if attempt := await self.ref.ask(Due(session)):
                            await attempt.ended.wait()

            async with anyio.create_task_group() as tasks:
                for _ in range(min(SWEEP_AT_ONCE, len(behind))):
                    tasks.start_soon(take_up)
        except StorageError as error:
            logger.warning("The sweep for summaries failed: %s", error)
        finally:
            self._sweeping = False


class Summaries:
    """How the registry and the handles reach the summarizer."""

    def __init__(self, ref: ActorRef[Due | None, Attempt | None], services: Services) -> None:
        self._ref = ref
        services.commits.subscribe(self._on_commit)

    @classmethod
    async def start(
        cls,
        actors: Supervisor,
        services: Services,
        leases: Leases,
        tasks: TaskGroup,
    ) -> "Summaries":
        agent = services.agent
        may_be_needed = not isinstance(agent, Agent) or has_summary_model(agent)
        factory = partial(Summarizer, services, leases, tasks, may_be_needed)
        return cls(await actors.spawn(factory, name="summarizer", mailbox=MAX_JOBS), services)

    def _on_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not (isinstance(write, RunMovedCut) and outcome.result and outcome.session):
            return
        if has_summary_model(write.agent):
            with suppress(OverloadedError, ClosedError):  # A sweep will find it.
                self._ref.tell_nowait(
                    Due(outcome.session, write.agent if write.is_own_agent else None)
                )

    async def demand(self, session: SessionRecord) -> None:
        attempt = await self._ref.ask(Due(session, demanded=True))
        if attempt is None:
            raise OverloadedError("Too many summaries are being written. Try again shortly.")
        await attempt.ended.wait()
        if attempt.error is not None:
            raise attempt.error
