"""Decide which sessions need a summary. `summarize.py` writes it.

A turn that moves its session's cut asks for a summary, and `Session.summarize` demands one. A sweep
finds the sessions whose summary is still behind their cut. A lease in storage keeps two processes
from paying for the same summary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import anyio

from runtime.actors.supervisor import Supervisor
from runtime.agent.agent import AnyAgent, has_summary_model
from runtime.errors import InvalidInputError
from runtime.jobs.leases import Leases
from runtime.jobs.queue import JobQueue, QueuePolicy, RunResult
from runtime.jobs.summarize import due_cut, summarize, summarize_rest
from runtime.jobs.sweep import SessionSweep
from runtime.memory.kinds import RollingSummary
from runtime.sessions.run_writes import RunMovedCut
from runtime.sessions.services import Services
from runtime.storage.base import Write, WriteOutcome
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

MAX_JOBS = 1000
MAX_JOBS_OF_TENANT = 500
MAX_BACKOFF = 3600.0
SWEEP_INTERVAL = 60.0
SWEEP_SIZE = 1000
SWEEP_AT_ONCE = 16
# How often a waiting caller checks on a summary that another process is writing.
LEASE_POLL = 0.25


class _SummaryRequest(NamedTuple):
    session: SessionRecord
    # The agent of the turn that moved the cut, if it was not the runtime's.
    agent: AnyAgent | None = None
    # A caller waits for it, so it also covers the cut that the next turn would make.
    demanded: bool = False

    @property
    def key(self) -> SessionKey:
        return self.session.key

    @property
    def job_key(self) -> int:
        """A session that reuses a deleted one's name does not wait for that one's job."""
        return self.session.id


class Summarizer:
    def __init__(self, actors: Supervisor, services: Services, leases: Leases) -> None:
        self._services = services
        self._leases = leases
        policy = QueuePolicy(
            max_jobs=MAX_JOBS,
            max_jobs_of_tenant=MAX_JOBS_OF_TENANT,
            sweep_interval=SWEEP_INTERVAL,
            max_backoff=MAX_BACKOFF,
            keeps_room=True,
        )
        # A sweep can only use the runtime's agent, so it is pointless if that has no summary model.
        sweeps = not isinstance(services.agent, AnyAgent) or has_summary_model(services.agent)
        self._queue = JobQueue(
            "summarizer", actors, policy, self._summarize, self._sweep if sweeps else None
        )
        self._sessions = SessionSweep(
            services, self._queue, _select, at_once=SWEEP_AT_ONCE, behind=True, size=SWEEP_SIZE
        )
        self._queue.start()
        services.commits.subscribe(self._on_commit)

    async def drain(self) -> None:
        await self._queue.drain()

    async def demand(self, session: SessionRecord) -> None:
        """Summarize all that has left the session's window, or raise what prevents it."""
        await self._queue.demand(_SummaryRequest(session, demanded=True))

    async def whole(self, session: SessionRecord) -> str | None:
        """Return a summary of all its turns that have ended, or None if it is deleted meanwhile."""
        services, key = self._services, session.key
        while True:
            await self.demand(session)
            memory = (await services.agent_for(key)).memory
            if not isinstance(memory, RollingSummary) or memory.model is None:
                raise _no_summary_model()
            current = await services.reader(key).session(key)
            if current is None or current.id != session.id:
                return None
            if (text := await summarize_rest(services, current, memory, memory.model)) is not None:
                return text or None

    def _on_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not (isinstance(write, RunMovedCut) and outcome.result and outcome.session):
            return
        if has_summary_model(write.agent):
            agent = write.agent if write.is_own_agent else None
            self._queue.request(_SummaryRequest(outcome.session, agent))

    async def _summarize(self, request: _SummaryRequest) -> RunResult:
        services = self._services
        memory = (request.agent or await services.agent_for(request.key)).memory
        if not isinstance(memory, RollingSummary) or memory.model is None:
            if request.demanded:
                raise _no_summary_model()
            return RunResult.NOT_APPLICABLE
        last = None
        while True:
            session = await services.reader(request.key).session(request.key)
            if session is None or session.id != request.session.id:
                return RunResult.DONE  # It was deleted.
            if last is None:
                last = await due_cut(services, session, memory) if request.demanded else session.cut
            if session.latest_summary >= last:
                return RunResult.DONE
            async with self._leases.hold(
                f"summary:{session.id}", tenant=session.key.tenant
            ) as lease:
                if lease is not None:
                    if await summarize(services, session, memory, memory.model, last):
                        return RunResult.DONE
                    last = None
                    continue
            if not request.demanded:
                return RunResult.TRY_LATER
            await anyio.sleep(LEASE_POLL)

    async def _sweep(self) -> None:
        await self._sessions.run()


def _no_summary_model() -> InvalidInputError:
    return InvalidInputError(
        "No model writes this session's summaries. Give its Agent memory=RollingSummary(model=...)."
    )


async def _select(behind: Sequence[SessionRecord], is_first: bool) -> list[_SummaryRequest]:
    return [_SummaryRequest(session) for session in behind]
