"""Observers, and the wrapper through which every route tells them of its turns and calls."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from runtime import (
    ClosedError,
    ConflictError,
    EndEvent,
    Event,
    Reply,
    ReplyStream,
    RestartEvent,
    StorageError,
    TextEvent,
    ToolCallEvent,
    Turn,
    TurnStatus,
    WaitingEvent,
)
from runtime.server.errors import StillOpenError
from runtime.server.identity import Identity
from runtime.server.streaming import first_of

log = logging.getLogger("runtime.server")

# The header of a response to a request that began nothing, since an earlier one had its key.
REPLAYED = "Idempotent-Replayed"


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """What an observer is asked to watch: a turn, or a stateless call if `conversation` is None.

    `messages` are those that the caller gave, each with `role` and `content`. `model` is None if
    an agent factory is yet to choose. The route "resumed" is the rest of a turn that this process
    has adopted or has taken the last decision on, and has no messages. Nor has a regeneration.
    """

    route: Literal["turns", "gateway", "openai", "ai-sdk", "ag-ui", "resumed"]
    identity: Identity
    conversation: str | None
    messages: Sequence[Mapping[str, Any]] = field(repr=False)
    model: str | None
    request_id: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Outcome:
    """How an operation ended. `status` is None if it was refused before it began.

    A `status` that is open is no failure: the turn waits for a decision, or goes on elsewhere.

    The text of `error` may come from a provider, so do not show it to users. `repeat` is true if
    the request's `Idempotency-Key` named a turn that had already ended, or that this process was
    already watching. Do not count the usage of such a turn again.
    """

    status: TurnStatus | None
    reply: Reply | None = field(default=None, repr=False)
    error: Exception | None = None
    turn: int | None = None
    repeat: bool = False


class Observation(Protocol):
    """Is told how one operation goes. Its methods run on the event loop, and must not block."""

    def first_text(self) -> None:
        """Called when the first piece of the reply arrives, if one does."""

    def end(self, outcome: Outcome) -> None:
        """Called exactly once, however the operation ends."""


Observer = Callable[[Operation], AbstractContextManager[Observation]]
"""A function that is called for each `Operation`, and returns a context manager.

That is entered and left in one task, which has the context variables of the request.
"""


class ObservedReply:
    """Gives a reply's text in pieces. After the last, there is a `reply` or its error is raised.

    It raises `StillOpenError` where its reader cannot follow a turn: into a wait for a decision,
    into another process, or past a restart that takes back text which was given. `until_held_up`
    returns the number of a waiting turn that the turn is queued behind.
    """

    reply: Reply

    def __init__(
        self,
        stream: ReplyStream,
        observations: Sequence[Observation],
        until_held_up: Callable[[], Awaitable[int]] | None = None,
        *,
        can_repeat: bool = False,
        is_repeat: bool = False,
    ) -> None:
        self.stream = stream
        self.turn = stream if isinstance(stream, Turn) else None
        self.end: EndEvent | None = None
        self.is_repeat = is_repeat
        # Whether the turn is meant to go on without this reader.
        self.is_left_open = False
        self._events = stream.events()
        self._awaiting_first_text = observations
        self._until_held_up = until_held_up
        self._can_repeat = can_repeat
        # Whether text has been given that a restart would take back.
        self._gave_draft = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        turn = self.turn
        while True:
            try:
                if turn is not None and turn.status is TurnStatus.QUEUED:
                    event = await first_of(self._events.__anext__, self._refuse_once_held_up)
                else:
                    event = await anext(self._events)
            except ClosedError as error:
                raise self._leave(503, "closed", "The server is stopping.") from error
            except StorageError as error:
                why = "The server's storage failed."
                raise self._leave(503, "storage_unavailable", why) from error
            match event:
                case TextEvent():
                    for observation in self._awaiting_first_text:
                        with _logging_failure():
                            observation.first_text()
                    self._awaiting_first_text, self._gave_draft = (), True
                    return event.text
                case ToolCallEvent():
                    self._gave_draft = False
                case RestartEvent() if self._gave_draft:
                    why = "The reply was begun again, so discard its text so far."
                    raise self._leave(503, "restarted", why)
                # A repeated request also reads the waits that are over.
                case WaitingEvent() if turn is not None and turn.status is TurnStatus.WAITING:
                    raise self._leave(409, "waiting", "A tool call waits for a decision.")
                case EndEvent():
                    self.end = event
                    if turn is not None and (later := turn.merged_into):
                        raise ConflictError(f"The turn was merged. Read turn {later} instead.")
                    self.reply = await self.stream.result()

    @property
    def headers(self) -> dict[str, str]:
        return {REPLAYED: "true"} if self.turn is not None and self.turn.is_repeat else {}

    async def finish(self) -> Reply:
        async for _ in self:
            self._gave_draft = False
        return self.reply

    async def _refuse_once_held_up(self) -> Event:
        assert self._until_held_up is not None
        number = await self._until_held_up()
        raise self._leave(409, "waiting", f"Turn {number} waits for a decision.")

    def _leave(self, status: int, code: str, why: str) -> StillOpenError:
        assert self.turn is not None  # A call with no session has its errors in its `EndEvent`.
        self.is_left_open = True
        return StillOpenError(status, code, why, self.turn.number, self._can_repeat)

    @property
    def outcome(self) -> Outcome:
        number = None if self.turn is None else self.turn.number
        if (end := self.end) is not None:
            return Outcome(end.status, end.reply, end.error, number, self.is_repeat)
        status = TurnStatus.CANCELLED
        if self.turn is not None and self.is_left_open:
            is_waiting = self.turn.status is TurnStatus.WAITING
            status = TurnStatus.WAITING if is_waiting else TurnStatus.QUEUED
        return Outcome(status, turn=number, repeat=self.is_repeat)


Opening = Callable[[Sequence[Observation]], AbstractAsyncContextManager[ObservedReply]]


@asynccontextmanager
async def observed(
    observers: Sequence[Observer], operation: Operation, opening: Opening
) -> AsyncIterator[ObservedReply]:
    """Enter `opening`. Each observer's `end` is called once, and no exception is thrown into it."""
    stack = ExitStack()
    observations: list[Observation] = []
    for observer in observers:
        with _logging_failure():
            observations.append(stack.enter_context(observer(operation)))
    observed_reply: ObservedReply | None = None
    refusal: Exception | None = None
    try:
        async with opening(observations) as observed_reply:
            yield observed_reply
    except Exception as error:
        refusal = error
        raise
    finally:
        outcome = Outcome(None, error=refusal) if observed_reply is None else observed_reply.outcome
        for observation in observations:
            with _logging_failure():
                observation.end(outcome)
        with _logging_failure():
            stack.close()


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("An observer failed. The operation goes on.")
