"""How recall, the registry and the handles reach the indexer."""

import contextvars
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from runtime.actors.ref import ActorRef
from runtime.actors.supervisor import Supervisor
from runtime.agent.agent import Agent
from runtime.agent.embedding import embed
from runtime.errors import ClosedError, OverloadedError
from runtime.jobs.indexer import MAX_JOBS, Attempt, Due, Indexer, embeddings_of
from runtime.jobs.leases import Leases
from runtime.recall.passages import MAX_CHARS
from runtime.sessions.run_writes import RunEnded
from runtime.sessions.services import Services
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.restore import IfUnchanged
from runtime.storage.session_writes import Append
from runtime.values.embeddings import Embeddings
from runtime.values.keys import SessionKey
from runtime.values.limits import Priority


class Indexing:
    """Until an agent has embeddings there is no actor, and nobody pays for one."""

    def __init__(
        self,
        actors: Supervisor,
        services: Services,
        leases: Leases,
        tasks: TaskGroup,
    ) -> None:
        self.is_on = False
        self._actors = actors
        self._services = services
        self._leases = leases
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self._ref: ActorRef[Due | None, Attempt | None] | None = None
        self._spawned = anyio.Event()
        self._early: list[Due] = []
        services.commits.subscribe(self._on_commit)
        if isinstance(services.agent, Agent) and embeddings_of(services.agent):
            self.start()

    def _on_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not self.is_on:
            return
        if isinstance(write, Append | IfUnchanged):
            self.changed(write.key)
        elif isinstance(write, RunEnded) and write.agent and embeddings_of(write.agent):
            self.changed(write.key, embeddings_of(write.agent))

    def start(self) -> None:
        if not self.is_on:
            self._context.run(self._tasks.start_soon, self._spawn)
            self.is_on = True

    async def _spawn(self) -> None:
        factory = partial(Indexer, self._services, self._leases, self._tasks)
        try:
            with suppress(ClosedError):
                self._ref = await self._actors.spawn(factory, name="indexer", mailbox=MAX_JOBS)
        finally:
            self._spawned.set()
        while self._early:
            self.changed(*self._early.pop()[:2])

    def changed(self, key: SessionKey, embeddings: Embeddings | None = None) -> None:
        if self._ref is not None:
            with suppress(OverloadedError, ClosedError):  # A sweep will find it.
                self._ref.tell_nowait(Due(key, embeddings))
        elif not self._spawned.is_set():
            self._early.append(Due(key, embeddings))

    async def demand(self, key: SessionKey, embeddings: Embeddings) -> None:
        self.start()
        await self._spawned.wait()
        if self._ref is None:
            raise ClosedError
        attempt = await self._ref.ask(Due(key, embeddings, demanded=True))
        if attempt is None:
            raise OverloadedError("Too many sessions are being embedded. Try again shortly.")
        await attempt.ended.wait()
        if attempt.error is not None:
            raise attempt.error

    async def embed_question(self, key: SessionKey, embeddings: Embeddings, text: str) -> bytes:
        if len(text) > MAX_CHARS:  # The start and the end are where the question is.
            text = f"{text[: MAX_CHARS // 2]} {text[-MAX_CHARS // 2 :]}"
        caller = self._services.caller_for(key, 0, Priority.MEDIUM)
        return (await embed(caller, embeddings, [text]))[0]
