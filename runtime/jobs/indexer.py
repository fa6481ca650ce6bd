"""Decide which sessions need embedding. `embed_session.py` computes and stores the vectors.

A turn, an append or an import asks for its session to be embedded, and `Session.wait_until_indexed`
demands it. A sweep compares every session's row with its `VectorMark` to find the rest. A lease in
storage keeps two processes from paying for the same vectors.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio

from runtime.actors.supervisor import Supervisor
from runtime.agent.agent import AnyAgent
from runtime.agent.embedding import embed
from runtime.concurrency.cancellation import contain_cancellation
from runtime.jobs.embed_session import embed_page, is_embedded, session_digest
from runtime.jobs.leases import Leases
from runtime.jobs.queue import JobQueue, QueuePolicy, RunResult
from runtime.jobs.sweep import SessionSweep
from runtime.recall.passages import MAX_CHARS
from runtime.scheduler.plans import limit_of
from runtime.scheduler.semaphore import FairSemaphore
from runtime.sessions.run_writes import RunEnded
from runtime.sessions.services import Services
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.restore import IfUnchanged
from runtime.storage.session_writes import Append
from runtime.values.charges import Purpose
from runtime.values.embeddings import Embeddings, VectorMark
from runtime.values.keys import SessionKey
from runtime.values.limits import Priority
from runtime.values.records import SessionRecord

logger = logging.getLogger("runtime")

MAX_JOBS = 1000
MAX_JOBS_OF_TENANT = 250
SWEEP_INTERVAL = 600.0
SWEEP_AT_ONCE = 8
# These bound the pages that are being embedded, so that a hung server cannot fill the pool.
MAX_PAGES = 16
MAX_PAGES_OF_TENANT = 4
# How often a job checks on a session that another process is embedding.
LEASE_POLL = 0.5
# How often a page checks whether its tenant's limits admit a call again.
LIMIT_POLL = 0.1


class _EmbeddingRequest(NamedTuple):
    key: SessionKey
    # This is used if the runtime's agent has none, as when a turn brings its own agent.
    embeddings: Embeddings | None = None

    @property
    def job_key(self) -> SessionKey:
        return self.key


class Indexer:
    """It has no actor and ignores commits until some agent has embeddings, so it costs nothing."""

    def __init__(self, actors: Supervisor, services: Services, leases: Leases) -> None:
        self._services = services
        self._leases = leases
        limits = services.limits
        self._pages = FairSemaphore(_page_limit(limits.max_concurrency, MAX_PAGES), limits)
        # A tenant's entry lives for as long as one of its jobs refers to it.
        self._tenants: WeakValueDictionary[str, _TenantPages] = WeakValueDictionary()
        policy = QueuePolicy(
            max_jobs=MAX_JOBS,
            max_jobs_of_tenant=MAX_JOBS_OF_TENANT,
            sweep_interval=SWEEP_INTERVAL,
            # Every message asks for a run, and each would be one more call to a failing server.
            requests_wait_for_retry=True,
            keeps_room=True,
        )
        self._queue = JobQueue("indexer", actors, policy, self._embed, self._sweep, _merge)
        self._sessions = SessionSweep(services, self._queue, self._select, at_once=SWEEP_AT_ONCE)
        services.commits.subscribe(self._on_commit)
        if isinstance(services.agent, AnyAgent) and _embeddings_of(services.agent):
            self.start()

    def start(self) -> None:
        """Begin to follow commits and to sweep. Calling it again does nothing."""
        self._queue.start()

    def request(self, key: SessionKey, embeddings: Embeddings | None = None) -> None:
        """Embed the session's new passages in the background."""
        self._queue.request(_EmbeddingRequest(key, embeddings))

    async def drain(self) -> None:
        await self._queue.drain()

    async def demand(self, key: SessionKey, embeddings: Embeddings) -> None:
        """Return once the session has been embedded, or raise what prevents it."""
        self.request(key, embeddings)  # The request is what gets retried after a failure.
        await self._queue.demand(_EmbeddingRequest(key, embeddings))

    async def embed_question(self, key: SessionKey, embeddings: Embeddings, text: str) -> bytes:
        """Return a question's vector. A turn waits for it, so it goes ahead of the indexing."""
        if len(text) > MAX_CHARS:  # The question is usually at the start or at the end.
            text = f"{text[: MAX_CHARS // 2]} {text[-MAX_CHARS // 2 :]}"
        caller = self._services.caller_for(key, None, Priority.MEDIUM, Purpose.EMBEDDING)
        return (await embed(caller, embeddings, [text]))[0]

    def _on_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not self._queue.started:
            return
        if isinstance(write, Append | IfUnchanged):
            self.request(write.key)
        elif isinstance(write, RunEnded) and write.agent and _embeddings_of(write.agent):
            self.request(write.key, _embeddings_of(write.agent))

    async def _embed(self, request: _EmbeddingRequest) -> RunResult:
        agent = await self._services.agent_for(request.key)
        embeddings = _embeddings_of(agent) or request.embeddings
        if embeddings and (
            session := await self._services.reader(request.key).session(request.key)
        ):
            await self._embed_pages(session, embeddings)
        return RunResult.DONE

    async def _embed_pages(self, session: SessionRecord, embeddings: Embeddings) -> None:
        services, name = self._services, session.key.tenant
        slots = limit_of(services.limits, name).max_in_flight
        tenant = self._tenants.setdefault(name, _TenantPages(slots))
        first: int | None = 1
        while first is not None:
            marks = await services.reader(session.key).vector_marks([session.id])
            if is_embedded(session, marks.get(session.id), embeddings):
                return
            # Release these after each page, so that short sessions need not wait for long ones.
            async with tenant.pages:
                # A tenant waits for its own limits here, where it keeps no other from a page.
                while services.pool.slots.is_tenant_limited(name):  # noqa: ASYNC110
                    await anyio.sleep(LIMIT_POLL)
                async with (
                    self._pages.hold(name, session.key.user),
                    self._leases.hold(f"vectors:{session.id}", tenant=name) as held,
                ):
                    if held is not None:
                        first = await embed_page(services, session, embeddings, first)
                        continue
            await anyio.sleep(LEASE_POLL)

    async def _sweep(self) -> None:
        await self._sessions.run()

    async def _select(
        self, sessions: Sequence[SessionRecord], is_first: bool
    ) -> list[_EmbeddingRequest]:
        if not sessions:
            return []
        reader = self._services.reader(sessions[0].key)
        marks = await reader.vector_marks([session.id for session in sessions])
        return [
            _EmbeddingRequest(session.key)
            for session in sessions
            if await self._is_behind(session, marks.get(session.id), is_first)
        ]

    async def _is_behind(
        self, session: SessionRecord, mark: VectorMark | None, is_first: bool
    ) -> bool:
        # The first sweep asks for every session's agent, since its model may have changed while no
        # process ran. Later sweeps spare the agent factory the sessions that have not changed.
        if not is_first and mark is not None and mark.state == session_digest(session):
            return False
        try:
            with contain_cancellation():
                embeddings = _embeddings_of(await self._services.agent_for(session.key))
        except Exception as error:
            logger.warning("The indexer's sweep got no agent for %r: %r", session.key, error)
            return False
        return embeddings is not None and not is_embedded(session, mark, embeddings)


class _TenantPages:
    """One tenant's limit on pages. It wraps the semaphore so that it can be weakly referenced."""

    def __init__(self, slots: int | None) -> None:
        self.pages = anyio.Semaphore(_page_limit(slots, MAX_PAGES_OF_TENANT))


def _page_limit(slots: int | None, most: int) -> int:
    """Indexing may use a quarter of the slots, but at least one and at most `most`."""
    return most if slots is None else min(max(slots // 4, 1), most)


def _embeddings_of(agent: AnyAgent) -> Embeddings | None:
    return agent.recall.embeddings if agent.recall else None


def _merge(earlier: _EmbeddingRequest, later: _EmbeddingRequest) -> _EmbeddingRequest:
    return later if later.embeddings else earlier
