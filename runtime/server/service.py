"""Opens and closes the runtime behind the routes, and starts operations on it.

At shutdown `ready` turns false first, so that new turns are refused. Open responses and then open
turns share one grace period. A turn that outlives its request is followed by a watcher task, which
exists only to tell the observers how the turn ended.
"""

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
from runtime.server.observing import ObservedReply, Observer, Operation, observed
from runtime.server.readiness import StorageCheck
from runtime.server.sampling import Tune

# The conversation that the runtime names to an agent factory for a call with no session.
_STATELESS = "(stateless)"
_PROBE_IDENTITY = Identity("(readiness)", "(readiness)")
# Seconds that watchers get after the runtime has closed. Their turns have ended, so they are quick.
_WATCHER_GRACE = 1.0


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
    # One event for each open response, which is set when that response ends.
    _streams: set[anyio.Event] = field(default_factory=set, init=False)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise ClosedError("The ChatApi is not running. Give its `lifespan` to the app.")
        return self._runtime

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the runtime. On leaving, open responses and turns get `grace` seconds in all."""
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
                            await next(iter(self._streams)).wait()
                self._watchers.cancel_scope.deadline = anyio.current_time() + _WATCHER_GRACE
        except BaseExceptionGroup as group:
            # Watchers raise nothing, so this is the runtime's error or the body's.
            raise group.exceptions[0] from None
        finally:
            self.ready, self._runtime, self._check = False, None, None

    async def storage_answers(self) -> bool:
        if self._check is None or self._check.is_stale:
            self._check = StorageCheck()
            self._watchers.start_soon(self._check.run, self.scope(_PROBE_IDENTITY))
        return await self._check.passes()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Count a response that a shutdown should wait for."""
        self._streams.add(ended := anyio.Event())
        try:
            yield
        finally:
            self._streams.remove(ended)
            ended.set()

    def scope(self, identity: Identity) -> Scope:
        return self.runtime.scope(identity.tenant, identity.user, identity.source)

    async def agent_for(self, identity: Identity, conversation: str | None) -> Agent:
        if isinstance(self.agent, Agent):
            return self.agent
        name = _STATELESS if conversation is None else conversation
        made = self.agent(SessionKey(identity.tenant, identity.user, identity.source, name))
        agent: Agent = await made if inspect.isawaitable(made) else made
        return agent

    def run_attached(
        self, operation: Operation, **options: Any
    ) -> AbstractAsyncContextManager[ObservedReply]:
        """Run an operation that is cancelled if its caller leaves."""
        return self._observed(operation, options, attached=True)

    async def start(self, operation: Operation, **options: Any) -> Turn:
        """Start a turn that outlives the request."""
        watching = self._observed(operation, options, attached=False)
        if self.observers and self.ready:
            turn = await self._watchers.start(_watch, watching)
        else:
            async with watching as observed_reply:
                turn = observed_reply.stream
        assert isinstance(turn, Turn)
        return turn

    @asynccontextmanager
    async def _observed(
        self, operation: Operation, options: dict[str, Any], *, attached: bool
    ) -> AsyncIterator[ObservedReply]:
        name = (operation.identity, operation.conversation, operation.request_id)
        repeat = name in self._requests
        if None not in name:
            self._requests.add(name)
        opening = self._open(operation, options, attached=attached)
        try:
            async with observed(
                self.observers, operation, opening, repeat=repeat
            ) as observed_reply:
                yield observed_reply
        finally:
            if not repeat:
                self._requests.discard(name)

    @asynccontextmanager
    async def _open(
        self, operation: Operation, options: dict[str, Any], *, attached: bool
    ) -> AsyncIterator[ReplyStream]:
        scope = self.scope(operation.identity)
        if not self.ready:
            raise ClosedError
        if operation.conversation is None:
            async with scope.complete_stream(operation.messages, **options) as stream:
                yield stream
            return
        session, text = scope.session(operation.conversation), operation.messages[-1]["content"]
        if attached:
            async with session.stream(text, request_id=operation.request_id, **options) as turn:
                yield turn
        else:
            yield await session.start(text, request_id=operation.request_id, **options)


async def _watch(
    watching: AbstractAsyncContextManager[ObservedReply], *, task_status: TaskStatus[ReplyStream]
) -> None:
    async with watching as observed_reply:
        task_status.started(observed_reply.stream)
        with suppress(Exception):  # The observers are told of the error.
            await observed_reply.finish()
