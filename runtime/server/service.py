"""Opens and closes the runtime behind the routes, and starts operations on it.

At shutdown `ready` turns false first, so that new turns are refused. Open responses and then open
turns share one grace period. With `resume`, the hand-over begins at the server's signal, which
comes before the server drains or drops its requests.

A turn that outlives its request is followed by a watcher task, which exists only to tell the
observers how the turn ended. It stops when the turn waits for a decision or leaves this process.
Whichever process carries the turn on starts another.
"""

import inspect
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup, TaskStatus

from runtime import (
    Agent,
    ClosedError,
    Event,
    Handler,
    Limits,
    ReplyStream,
    Resume,
    Runtime,
    Scope,
    Session,
    SessionKey,
    StorageError,
    Turn,
    TurnStatus,
)
from runtime.server.identity import Identity
from runtime.server.observing import Observation, ObservedReply, Observer, Operation, log, observed
from runtime.server.readiness import StorageCheck
from runtime.server.sampling import Tune
from runtime.server.signals import on_stop_signal
from runtime.server.streaming import first_of
from runtime.server.waiting import until_held_up

# The conversation that the runtime names to an agent factory for a call with no session.
_STATELESS = "(stateless)"
_PROBE_IDENTITY = Identity("(readiness)", "(readiness)")
# Seconds that watchers get after the runtime has closed. Their turns have ended, so they are quick.
_WATCHER_GRACE = 1.0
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
    _watchers: TaskGroup = field(init=False)
    # One thread, since decoding is bound by the GIL, and more would only take it from the loop.
    _decoder: anyio.CapacityLimiter | None = field(default=None, init=False)
    # Each tenant has one request in the decoder's queue, so tenants are served in rotation.
    _uploads: WeakValueDictionary[str, anyio.Lock] = field(
        default_factory=WeakValueDictionary, init=False
    )
    _check: StorageCheck | None = field(default=None, init=False)
    _requests: set[object] = field(default_factory=set, init=False)
    # The turns whose observers are being told of them.
    _observed_turns: Counter[tuple[SessionKey, int]] = field(default_factory=Counter, init=False)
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
        resume = self.resume
        if resume and self.observers:
            resume = replace(resume, on_resume=partial(self._on_resume, resume))
        try:
            async with anyio.create_task_group() as self._watchers:
                with anyio.CancelScope() as closing:
                    async with self.opener(resume=resume or False) as self._runtime:
                        self.ready = True
                        self._watchers.start_soon(self._shut_down_when_signalled)
                        with on_stop_signal(self.stopping.set):
                            yield
                        self.begin_shutdown()
                        self.ready = False
                        closing.deadline = min(self._deadline, anyio.current_time() + self.grace)
                        while self._streams:
                            await next(iter(self._streams)).wait()
                self._watchers.cancel_scope.deadline = anyio.current_time() + _WATCHER_GRACE
        except BaseExceptionGroup as group:
            # Watchers raise nothing, so this is the runtime's error or the body's.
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
            self._watchers.start_soon(self._check.run, self.runtime, self.scope(_PROBE_IDENTITY))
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
        """Decode a request's attachments off the loop."""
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

    def run_attached(
        self, operation: Operation, **options: Any
    ) -> AbstractAsyncContextManager[ObservedReply]:
        """Run an operation that is cancelled if its caller leaves."""
        return observed(self.observers, operation, partial(self._open, operation, options, True))

    async def start(self, operation: Operation, **options: Any) -> Turn:
        """Start a turn that outlives the request."""
        watching = observed(
            self.observers, operation, partial(self._open, operation, options, False)
        )
        if self.observers and self.ready:
            turn = await self._watchers.start(_watch, watching)
        else:
            async with watching as observed_reply:
                turn = observed_reply.stream
        assert isinstance(turn, Turn)
        return turn

    def observe_the_rest(self, key: SessionKey, turn: Turn) -> None:
        """Tell the observers of a turn that this process carries on, unless they follow it."""
        if self.observers:
            self._watchers.start_soon(self._watch_the_rest, key, turn)

    def _on_resume(self, resume: Resume, key: SessionKey, turn: Turn) -> Any:
        self.observe_the_rest(key, turn)
        return resume.on_resume(key, turn) if resume.on_resume else None

    async def _watch_the_rest(self, key: SessionKey, turn: Turn) -> None:
        @asynccontextmanager
        async def opening(observations: Sequence[Observation]) -> AsyncIterator[ObservedReply]:
            with self._observing(key, turn):
                yield ObservedReply(turn, observations, partial(self.until_held_up, key, turn))

        if (key, turn.number) not in self._observed_turns:
            identity = Identity(key.tenant, key.user, key.source)
            operation = Operation(
                route="resumed",
                identity=identity,
                conversation=key.conversation,
                messages=(),
                model=None,
            )
            await _watch(observed(self.observers, operation, opening))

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
    def _observing(self, key: SessionKey, turn: Turn) -> Iterator[None]:
        name = key, turn.number
        self._observed_turns[name] += 1
        try:
            yield
        finally:
            self._observed_turns[name] -= 1
            if not self._observed_turns[name]:
                del self._observed_turns[name]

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
    async def _open(
        self,
        operation: Operation,
        options: dict[str, Any],
        attached: bool,
        observations: Sequence[Observation],
    ) -> AsyncIterator[ObservedReply]:
        scope = self.scope(operation.identity)
        if not self.ready:
            raise ClosedError
        if operation.conversation is None:
            async with scope.complete_stream(**options) as stream:
                yield ObservedReply(stream, observations)
            return
        session = scope.session(operation.conversation)
        # An operation that brings no question asks a stored one again.
        start: Callable[..., Awaitable[Turn]] = session.start_regenerating
        if operation.messages:
            start = partial(session.start, operation.messages[-1]["content"])
        has_id = operation.request_id is not None
        with self._requesting(operation) as repeat:
            # `stream` would cancel even a waiting turn when we leave, so we cancel by ourselves.
            # Like it, we cancel only a turn that this request began.
            first_free = await _first_free_number(session) if attached and has_id else 0
            turn = await start(request_id=operation.request_id, **options)
            options.pop("attachments", None)  # They are stored, and a watcher may last long.
            must_cancel = attached and not repeat and turn.number >= first_free
            if has_id:
                repeat |= turn.status not in (TurnStatus.QUEUED, TurnStatus.RUNNING)
                repeat |= (session.key, turn.number) in self._observed_turns
            held_up = partial(self.until_held_up, session.key, turn)
            reply = ObservedReply(turn, observations, held_up, can_repeat=has_id, is_repeat=repeat)
            with self._observing(session.key, turn):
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


async def _watch(
    watching: AbstractAsyncContextManager[ObservedReply],
    *,
    task_status: TaskStatus[ReplyStream] = anyio.TASK_STATUS_IGNORED,
) -> None:
    async with watching as observed_reply:
        task_status.started(observed_reply.stream)
        with suppress(Exception):  # The observers are told of the error.
            await observed_reply.finish()
