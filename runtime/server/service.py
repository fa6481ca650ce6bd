"""The runtime behind the routes: its life, and the operations that are under way."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from runtime import Agent, ClosedError, ReplyStream, Runtime, Scope, SessionKey, Turn
from runtime.server.identity import Identity
from runtime.server.observing import Observer, Operation, Reading, observed
from runtime.server.readiness import StorageCheck
from runtime.server.sampling import Tune

# The conversation that the runtime names to an agent factory for a call with no session.
_STATELESS = "(stateless)"
_NOBODY = Identity("(readiness)", "(readiness)")
# Once the runtime has closed, a watcher needs only to be scheduled to hear the end.
_LAST_WORDS = 1.0


@dataclass(kw_only=True)
class Service:
    agent: Agent | Callable[[SessionKey], Any]
    opener: Callable[[], AbstractAsyncContextManager[Runtime]]
    grace: float
    observers: Sequence[Observer]
    reveal: frozenset[str]
    tune: Tune

    ready: bool = field(default=False, init=False)
    _runtime: Runtime | None = field(default=None, init=False)
    _watchers: TaskGroup = field(init=False)
    _check: StorageCheck | None = field(default=None, init=False)
    _requests: set[object] = field(default_factory=set, init=False)
    _streams: int = field(default=0, init=False)
    _quiet: anyio.Event | None = field(default=None, init=False)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise ClosedError("The ChatApi is not running. Give its `lifespan` to the app.")
        return self._runtime

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving gives open streams and turns one grace between them."""
        if self._runtime is not None:
            raise RuntimeError("This ChatApi is already running. Make one for each app.")
        try:
            async with anyio.create_task_group() as self._watchers:
                with anyio.CancelScope() as closing:
                    async with self.opener() as self._runtime:
                        self.ready = True
                        yield
                        self.ready = False
                        closing.deadline = anyio.current_time() + self.grace
                        while self._streams:
                            self._quiet = anyio.Event()
                            await self._quiet.wait()
                self._watchers.cancel_scope.deadline = anyio.current_time() + _LAST_WORDS
        except BaseExceptionGroup as group:
            # Watchers raise nothing, so this is the runtime's error or the body's.
            raise group.exceptions[0] from None
        finally:
            self.ready, self._runtime, self._check = False, None, None

    async def storage_answers(self) -> bool:
        if self._check is None or self._check.is_stale:
            self._check = StorageCheck()
            self._watchers.start_soon(self._check.run, self.scope(_NOBODY))
        return await self._check.passes()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Count a response that a shutdown should wait for."""
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1
            if not self._streams and self._quiet is not None:
                self._quiet.set()

    def scope(self, identity: Identity) -> Scope:
        return self.runtime.scope(identity.tenant, identity.user, identity.source)

    async def agent_for(self, identity: Identity, conversation: str | None) -> Agent:
        if isinstance(self.agent, Agent):
            return self.agent
        name = _STATELESS if conversation is None else conversation
        made = self.agent(SessionKey(identity.tenant, identity.user, identity.source, name))
        agent: Agent = await made if inspect.isawaitable(made) else made
        return agent

    def attend(self, operation: Operation, **options: Any) -> AbstractAsyncContextManager[Reading]:
        """Run an operation that is cancelled if its caller leaves."""
        return self._observed(operation, options, attended=True)

    async def start(self, operation: Operation, **options: Any) -> Turn:
        """Start a turn that outlives the request."""
        watching = self._observed(operation, options, attended=False)
        if self.observers and self.ready:
            turn = await self._watchers.start(_watch, watching)
        else:
            async with watching as reading:
                turn = reading.stream
        assert isinstance(turn, Turn)
        return turn

    @asynccontextmanager
    async def _observed(
        self, operation: Operation, options: dict[str, Any], *, attended: bool
    ) -> AsyncIterator[Reading]:
        name = (operation.identity, operation.conversation, operation.request_id)
        repeat = name in self._requests
        if None not in name:
            self._requests.add(name)
        opening = self._open(operation, options, attended=attended)
        try:
            async with observed(self.observers, operation, opening, repeat=repeat) as reading:
                yield reading
        finally:
            if not repeat:
                self._requests.discard(name)

    @asynccontextmanager
    async def _open(
        self, operation: Operation, options: dict[str, Any], *, attended: bool
    ) -> AsyncIterator[ReplyStream]:
        scope = self.scope(operation.identity)
        if not self.ready:
            raise ClosedError
        if operation.conversation is None:
            async with scope.complete_stream(operation.messages, **options) as stream:
                yield stream
            return
        session, text = scope.session(operation.conversation), operation.messages[-1]["content"]
        if attended:
            async with session.stream(text, request_id=operation.request_id, **options) as turn:
                yield turn
        else:
            yield await session.start(text, request_id=operation.request_id, **options)


async def _watch(
    watching: AbstractAsyncContextManager[Reading], *, task_status: TaskStatus[ReplyStream]
) -> None:
    async with watching as reading:
        task_status.started(reading.stream)
        with suppress(Exception):  # The observers hear of it.
            await reading.finish()
