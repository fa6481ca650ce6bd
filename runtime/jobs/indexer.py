"""The actor that decides which sessions are embedded, and when to try again."""

import logging
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from runtime.actors.actor import Actor
from runtime.agent.agent import Agent
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ClosedError, StorageError
from runtime.jobs.embed_session import embed_page, is_done, state_of
from runtime.jobs.leases import Leases
from runtime.sessions.services import Services
from runtime.storage.base import Scan
from runtime.values.embeddings import Embeddings, VectorMark
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

logger = logging.getLogger("runtime")

SWEEP_INTERVAL = 600.0
SWEEP_AT_ONCE = 8
# Past these a session is left to the sweep.
MAX_JOBS = 1000
MAX_JOBS_OF_TENANT = 250
# Pages at work, so that a hung endpoint cannot take the pool's slots.
AT_ONCE = 16
AT_ONCE_OF_TENANT = 4
# Seconds before each new try. After the last, the sweep tries.
BACKOFF = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
LEASE_POLL = 0.5


def embeddings_of(agent: Agent) -> Embeddings | None:
    return agent.recall.embeddings if agent.recall else None


class Due(NamedTuple):
    key: SessionKey
    # Used if the runtime's agent has none, as when a turn brings its own.
    embeddings: Embeddings | None = None
    # A caller waits for it, so it ends a backoff.
    demanded: bool = False


@dataclass(slots=True)
class Attempt:
    embeddings: Embeddings | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = field(default_factory=ClosedError)


@dataclass(slots=True)
class _Job:
    """One session's attempts. The next one takes in everything that falls due meanwhile."""

    next: Attempt | None = None
    demanded: anyio.Event = field(default_factory=anyio.Event)


class Indexer(Actor[Due | None, Attempt | None]):
    """The work runs in `tasks`, so a slow model holds up no other session. None is a sweep."""

    def __init__(self, services: Services, leases: Leases, tasks: TaskGroup) -> None:
        self._services = services
        self._leases = leases
        self._tasks = tasks
        self._jobs: dict[SessionKey, _Job] = {}
        self._by_tenant: Counter[str] = Counter()
        self._room = anyio.Semaphore(_share(services.limits.max_concurrency, AT_ONCE))
        self._rooms: WeakValueDictionary[str, _Room] = WeakValueDictionary()
        self._sweeping = False
        self._knows_models = False

    async def on_start(self) -> None:
        self.ref.tell_nowait(None)
        self.ref.every(SWEEP_INTERVAL, None)

    async def receive(self, due: Due | None) -> Attempt | None:
        if due is None:
            if not self._sweeping:
                self._sweeping = True
                self._tasks.start_soon(self._sweep)
            return None
        key = due.key
        if (job := self._jobs.get(key)) is None:
            if len(self._jobs) >= MAX_JOBS or self._by_tenant[key.tenant] >= MAX_JOBS_OF_TENANT:
                return None
            job = self._jobs[key] = _Job()
            self._by_tenant[key.tenant] += 1
            self._tasks.start_soon(self._work, key, job)
        job.next = job.next or Attempt()
        job.next.embeddings = due.embeddings or job.next.embeddings
        if due.demanded:
            job.demanded.set()
        return job.next

    async def _work(self, key: SessionKey, job: _Job) -> None:
        waits = iter(BACKOFF)
        try:
            while (attempt := job.next) is not None:
                job.next, job.demanded = None, anyio.Event()
                await self._run(key, attempt)
                if attempt.error is None:
                    waits = iter(BACKOFF)
                    continue
                logger.warning("Embedding %r failed: %r", key, attempt.error)
                if (wait := next(waits, None)) is not None:
                    job.next = job.next or Attempt(attempt.embeddings)
                if job.next is not None:
                    with anyio.move_on_after((wait or BACKOFF[-1]) * random.uniform(1, 1.2)):
                        await job.demanded.wait()
        finally:
            del self._jobs[key]
            self._by_tenant -= Counter([key.tenant])
            if job.next is not None:
                job.next.ended.set()

    async def _run(self, key: SessionKey, attempt: Attempt) -> None:
        try:
            with contain_cancellation():
                own = embeddings_of(await self._services.agent_for(key))
                if embeddings := own or attempt.embeddings:
                    await self._embed(key, embeddings)
            attempt.error = None
        except Exception as error:
            attempt.error = error
        finally:
            attempt.ended.set()

    async def _embed(self, key: SessionKey, embeddings: Embeddings) -> None:
        storage = self._services.storage
        if (session := await storage.session(key)) is None:
            return
        limits = self._services.limits
        slots = limits.tenants.get(key.tenant, limits.default_tenant).max_in_flight
        room = self._rooms.setdefault(key.tenant, _Room(slots))
        first: int | None = 1
        while first is not None:
            if is_done(
                session, (await storage.vector_marks([session.id])).get(session.id), embeddings
            ):
                return
            # Taken for a page at a time, so that long sessions take turns with short ones.
            async with room.places, self._room, self._leases.hold(f"vectors:{session.id}") as lease:
                if lease is not None:
                    first = await embed_page(self._services, session, embeddings, first)
                    continue
            await anyio.sleep(LEASE_POLL)

    async def _sweep(self) -> None:
        """Compare each session's row with its mark, and take up those that differ."""
        try:
            storage, scan = self._services.storage, Scan()
            while sessions := await storage.scan(scan):
                marks = await storage.vector_marks([session.id for session in sessions])
                await self._take_up(
                    [s.key for s in sessions if await self._lags(s, marks.get(s.id))]
                )
                scan = Scan(after=sessions[-1].key)
            self._knows_models = True
        except (StorageError, ClosedError) as error:
            if isinstance(error, StorageError):
                logger.warning("The sweep for vectors failed: %s", error)
        finally:
            self._sweeping = False

    async def _lags(self, session: SessionRecord, mark: VectorMark | None) -> bool:
        # Only the first sweep asks for the agent of a session that has not changed.
        if self._knows_models and mark is not None and mark.state == state_of(session):
            return False
        try:
            with contain_cancellation():
                embeddings = embeddings_of(await self._services.agent_for(session.key))
        except Exception as error:
            logger.warning("The sweep for vectors got no agent for %r: %r", session.key, error)
            return False
        return embeddings is not None and not is_done(session, mark, embeddings)

    async def _take_up(self, keys: list[SessionKey]) -> None:
        todo = (key for key in keys if key not in self._jobs)

        async def take_up() -> None:
            for key in todo:
                with suppress(ClosedError):
                    if attempt := await self.ref.ask(Due(key)):
                        await attempt.ended.wait()

        async with anyio.create_task_group() as tasks:
            for _ in range(min(SWEEP_AT_ONCE, len(keys))):
                tasks.start_soon(take_up)


class _Room:
    """A tenant's. It lives as long as one of its jobs does."""

    def __init__(self, slots: int | None) -> None:
        self.places = anyio.Semaphore(_share(slots, AT_ONCE_OF_TENANT))


def _share(slots: int | None, most: int) -> int:
    """Of few slots, indexing gets a quarter."""
    return most if slots is None else min(max(slots // 4, 1), most)
