"""Opens and closes the runtime behind the routes, and starts operations on it.

At shutdown `ready` turns false first, so that new turns are refused. Open responses and then open
turns share one grace period. With `resume`, the hand-over begins at the server's signal, which
comes before the server drains or drops its requests.
"""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from runtime import (
    Agent,
    ClosedError,
    Event,
    Handler,
    Identity,
    Limits,
    Observer,
    Operation,
    Resume,
    Runtime,
    Scope,
    Session,
    SessionKey,
    StorageError,
    Turn,
    TurnStatus,
)
from runtime.server.metrics import Metrics
from runtime.server.readiness import StorageCheck
from runtime.server.replies import RelayedReply, log
from runtime.server.sampling import Tune
from runtime.server.signals import on_stop_signal
from runtime.server.streaming import first_of
from runtime.server.waiting import until_held_up

# The conversation that the runtime names to an agent factory for a call with no session.
_STATELESS = "(stateless)"
_PROBE_IDENTITY = Identity("(readiness)", "(readiness)")
# How long a request whose client has left waits for the cancellation to be stored.
_CANCEL_TIMEOUT = 10.0

_Decoded = TypeVar("_Decoded")


@dataclass(kw_only=True)
class Service:
    agent: Agent | Handler | Callable[[SessionKey], Any]
    opener: Callable[..., AbstractAsyncContextManager[Runtime]]
    resume: Resume | None
    limits: Limits
    observers: Sequence[Observer]
    reveal: frozenset[str]
    tune: Tune
    # Whether a turn is given the tools that its client declares.
    client_tools: bool
    # Whether its client's system messages reach the prompt. None if the host has not chosen.
    client_instructions: bool | None
    # Whether the host is yet to be told that they reach an agent with tools.
    warns_of_instructions: bool

    ready: bool = field(default=False, init=False)
    # Whether the runtime was ended by an error, and not by a shutdown.
    has_failed: bool = field(default=False, init=False)
    # Set at the first sign of a shutdown.
    stopping: anyio.Event = field(init=False)
    _deadline: float = field(default=math.inf, init=False)
    _runtime: Runtime | None = field(default=None, init=False)
    _tasks: TaskGroup = field(init=False)
    # One thread, since decoding is bound by the GIL, and more would only take it from the loop.
    _decoder: anyio.CapacityLimiter | None = field(default=None, init=False)
    # Each tenant has one request in the decoder's queue, so tenants are served in rotation.
    _uploads: WeakValueDictionary[str, anyio.Lock] = field(
        default_factory=WeakValueDictionary, init=False
    )
    _check: StorageCheck | None = field(default=None, init=False)
    _requests: set[object] = field(default_factory=set, init=False)
    # One event for each open response, which is set when that response ends.
    _streams: set[anyio.Event] = field(default_factory=set, init=False)

    @property
    def grace(self) -> float:
        return self.limits.shutdown_grace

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
        self.stopping, self._deadline = anyio.Event(), math.inf
        self.has_failed, self._decoder = False, anyio.CapacityLimiter(1)
        self.warn_if_exposed(self.agent)
        try:
            async with anyio.create_task_group() as self._tasks:
                with anyio.CancelScope() as closing:
                    async with self.opener(resume=self.resume or False) as self._runtime:
                        self.ready = True
                        self._tasks.start_soon(self._shut_down_when_signalled)
                        for each in self.observers:
                            if isinstance(each, Metrics):
                                await self._tasks.start(each.share, self._runtime)
                        with on_stop_signal(self.stopping.set):
                            yield
                        self.begin_shutdown()
                        self.ready = False
                        closing.deadline = min(self._deadline, anyio.current_time() + self.grace)
                        while self._streams:
                            await next(iter(self._streams)).wait()
                self._tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            # Our tasks raise nothing, so this is the runtime's error or the body's.
            self.has_failed = True
            raise group.exceptions[0] from None
        finally:
            self.ready, self._runtime, self._check = False, None, None

    def warn_if_exposed(self, agent: object) -> None:
        """Warn once. What a handler's body calls cannot be seen, so it counts as having tools."""
        has_tools = isinstance(agent, Handler) or (isinstance(agent, Agent) and agent.tools)
        if self.warns_of_instructions and has_tools:
            self.warns_of_instructions = False
            log.warning(
                "Through /v1/chat/completions, any user can add to the system prompt of an agent "
                "that may call tools, and the transcript will not show it. Give ChatApi "
                "client_instructions=False, or give serve --no-client-instructions. To allow it, "
                "use True or --client-instructions."
            )

    async def _shut_down_when_signalled(self) -> None:
        # A signal's callback runs in no task, where anyio cannot be used.
        await self.stopping.wait()
        self.begin_shutdown()

    def begin_shutdown(self) -> None:
        if not self.ready:
            return
        self.stopping.set()
        # With no process to hand turns to, we take them for as long as the server brings them.
        if self.resume:
            self.ready, self._deadline = False, anyio.current_time() + self.grace
            self.runtime.begin_shutdown()

    async def storage_answers(self) -> bool:
        if self._check is None or self._check.is_stale:
            self._check = StorageCheck()
            self._tasks.start_soon(self._check.run, self.runtime, self.scope(_PROBE_IDENTITY))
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

    async def decode(self, tenant: str, work: Callable[[], _Decoded]) -> _Decoded:
        """Decode a request's attachments, or parse its Markdown, off the loop."""
        lock = self._uploads.setdefault(tenant, anyio.Lock())
        async with lock:
            return await anyio.to_thread.run_sync(work, limiter=self._decoder)

    async def agent_for(self, identity: Identity, conversation: str | None) -> Agent | Handler:
        if isinstance(self.agent, Agent | Handler):
            return self.agent
        name = _STATELESS if conversation is None else conversation
        made = self.agent(SessionKey(identity.tenant, identity.user, identity.source, name))
        agent: Agent | Handler = await made if inspect.isawaitable(made) else made
        return agent

    async def start(self, operation: Operation, **options: Any) -> Turn:
        """Start a turn that outlives the request."""
        with self._beginning(operation):
            return await self._start(operation, options)

    @asynccontextmanager
    async def run_attached(
        self, operation: Operation, **options: Any
    ) -> AsyncIterator[RelayedReply]:
        """Run an operation that is cancelled if its caller leaves."""
        async with AsyncExitStack() as stack:
            with self._beginning(operation):
                if operation.conversation is None:
                    opening = self.scope(operation.identity).complete_stream(**options)
                    reply = RelayedReply(await stack.enter_async_context(opening))
                else:
                    reply = await stack.enter_async_context(self._attend(operation, options))
            yield reply

    @contextmanager
    def _beginning(self, operation: Operation) -> Iterator[None]:
        with self.runtime.observe(operation):
            if not self.ready:
                raise ClosedError
            yield

    def _session(self, operation: Operation) -> Session:
        assert operation.conversation is not None
        return self.scope(operation.identity).session(operation.conversation)

    async def _start(self, operation: Operation, options: dict[str, Any]) -> Turn:
        session = self._session(operation)
        # An operation that brings no question asks a stored one again.
        start: Callable[..., Awaitable[Turn]] = session.start_regenerating
        if operation.messages:
            start = partial(session.start, operation.messages[-1]["content"])
        turn = await start(request_id=operation.request_id, **options)
        options.pop("attachments", None)  # They are stored, and the turn may last long.
        return turn

    async def until_held_up(self, key: SessionKey, turn: Turn) -> int:
        return await until_held_up(self.runtime, key, turn)

    async def next_event(self, key: SessionKey, turn: Turn, events: AsyncIterator[Event]) -> Event:
        """At shutdown, raise `ClosedError` in place of a wait that would outlast any grace."""

        async def close_at_shutdown() -> Event:
            await self.stopping.wait()
            await self.until_held_up(key, turn)
            raise ClosedError

        if turn.status in (TurnStatus.WAITING, TurnStatus.QUEUED):
            return await first_of(events.__anext__, close_at_shutdown)
        return await anext(events)

    @contextmanager
    def _requesting(self, operation: Operation) -> Iterator[bool]:
        """Give whether a request with the same `Idempotency-Key` is open in this process."""
        name = (operation.identity, operation.conversation, operation.request_id)
        repeat = name in self._requests
        if operation.request_id is not None:
            self._requests.add(name)
        try:
            yield repeat
        finally:
            if not repeat:
                self._requests.discard(name)

    @asynccontextmanager
    async def _attend(
        self, operation: Operation, options: dict[str, Any]
    ) -> AsyncIterator[RelayedReply]:
        session, has_id = self._session(operation), operation.request_id is not None
        with self._requesting(operation) as repeat:
            # `stream` would cancel even a waiting turn when we leave, so we cancel by ourselves.
            # Like it, we cancel only a turn that this request began.
            first_free = await _first_free_number(session) if has_id else 0
            turn = await self._start(operation, options)
            must_cancel = not repeat and turn.number >= first_free
            reply = RelayedReply(
                turn, partial(self.until_held_up, session.key, turn), can_repeat=has_id
            )
            try:
                yield reply
            finally:
                is_handed_over = self.resume is not None and not self.ready
                reply.is_left_open |= is_handed_over or turn.status is TurnStatus.WAITING
                if must_cancel and turn.status.is_open and not reply.is_left_open:
                    await _cancel(turn)


async def _first_free_number(session: Session) -> int:
    """The lowest number of a turn that a request could begin now. A retry reuses the last one."""
    last = await session.history(limit=1)
    return last[0].turn + last[0].status.is_open if last else 1


async def _cancel(turn: Turn) -> None:
    with anyio.move_on_after(_CANCEL_TIMEOUT, shield=True), suppress(ClosedError, StorageError):
        await turn.cancel()
