"""Observers, and the wrapper through which every route tells them of its turns and calls."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from runtime import EndEvent, Reply, ReplyStream, TextEvent, Turn, TurnStatus
from runtime.server.identity import Identity

log = logging.getLogger("runtime.server")


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """What an observer is asked to watch: a turn, or a stateless call if `conversation` is None.

    `messages` are those that the caller gave, each with `role` and `content`. `model` is None if
    an agent factory is yet to choose.
    """

    route: Literal["turns", "gateway", "openai"]
    identity: Identity
    conversation: str | None
    messages: Sequence[Mapping[str, Any]] = field(repr=False)
    model: str | None
    request_id: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Outcome:
    """How an operation ended. `status` is None if it was refused before it began.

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
    """Gives a reply's text in pieces. After the last, there is a `reply` or its error is raised."""

    reply: Reply

    def __init__(self, stream: ReplyStream, observations: Sequence[Observation]) -> None:
        self.stream = stream
        self.end: EndEvent | None = None
        self._events = stream.events()
        self._awaiting_first_text = observations

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for event in self._events:
            if isinstance(event, TextEvent):
                for observation in self._awaiting_first_text:
                    with _logging_failure():
                        observation.first_text()
                self._awaiting_first_text = ()
                return event.text
            if isinstance(event, EndEvent):
                self.end = event
                self.reply = await self.stream.result()
        raise StopAsyncIteration

    async def finish(self) -> Reply:
        async for _ in self:
            pass
        return self.reply


@asynccontextmanager
async def observed(
    observers: Sequence[Observer],
    operation: Operation,
    opening: AbstractAsyncContextManager[ReplyStream],
    *,
    repeat: bool = False,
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
        async with opening as stream:
            if operation.request_id is not None and isinstance(stream, Turn):
                repeat |= not stream.status.is_open
            observed_reply = ObservedReply(stream, observations)
            yield observed_reply
    except Exception as error:
        refusal = error
        raise
    finally:
        outcome = (
            Outcome(None, error=refusal)
            if observed_reply is None
            else _outcome(observed_reply, repeat)
        )
        for observation in observations:
            with _logging_failure():
                observation.end(outcome)
        with _logging_failure():
            stack.close()


def _outcome(observed_reply: ObservedReply, repeat: bool) -> Outcome:
    number = observed_reply.stream.number if isinstance(observed_reply.stream, Turn) else None
    if (end := observed_reply.end) is None:
        return Outcome(TurnStatus.CANCELLED, turn=number, repeat=repeat)
    return Outcome(end.status, end.reply, end.error, number, repeat)


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("An observer failed. The operation goes on.")
