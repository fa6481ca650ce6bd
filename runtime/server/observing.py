"""The one way by which a route asks a model, and the hook for those who watch."""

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
    """A turn, or a stateless call if `conversation` is None.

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

    The text of `error` may be a provider's. A `repeat` met the turn of an earlier request, one
    that had ended or that this process was watching, so its usage is not new.
    """

    status: TurnStatus | None
    reply: Reply | None = field(default=None, repr=False)
    error: Exception | None = None
    turn: int | None = None
    repeat: bool = False


class Observation(Protocol):
    """Hears of one operation. Neither method may block."""

    def first_text(self) -> None: ...

    def end(self, outcome: Outcome) -> None: ...


# Entered and left in one task, which has the context variables of the request.
Observer = Callable[[Operation], AbstractContextManager[Observation]]


class Reading:
    """Gives a reply's text in pieces. After the last, there is a `reply` or its error is raised."""

    reply: Reply

    def __init__(self, stream: ReplyStream, observations: Sequence[Observation]) -> None:
        self.stream = stream
        self.end: EndEvent | None = None
        self._events = stream.events()
        self._unaware = observations

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for event in self._events:
            if isinstance(event, TextEvent):
                for observation in self._unaware:
                    with _contained():
                        observation.first_text()
                self._unaware = ()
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
) -> AsyncIterator[Reading]:
    """Enter `opening`. Each observer hears `end` once, whatever happens, and no exception."""
    stack = ExitStack()
    observations: list[Observation] = []
    for observer in observers:
        with _contained():
            observations.append(stack.enter_context(observer(operation)))
    reading: Reading | None = None
    refusal: Exception | None = None
    try:
        async with opening as stream:
            if operation.request_id is not None and isinstance(stream, Turn):
                repeat |= not stream.status.is_open
            reading = Reading(stream, observations)
            yield reading
    except Exception as error:
        refusal = error
        raise
    finally:
        outcome = Outcome(None, error=refusal) if reading is None else _outcome(reading, repeat)
        for observation in observations:
            with _contained():
                observation.end(outcome)
        with _contained():
            stack.close()


def _outcome(reading: Reading, repeat: bool) -> Outcome:
    number = reading.stream.number if isinstance(reading.stream, Turn) else None
    if (end := reading.end) is None:
        return Outcome(TurnStatus.CANCELLED, turn=number, repeat=repeat)
    return Outcome(end.status, end.reply, end.error, number, repeat)


@contextmanager
def _contained() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("An observer failed. The operation goes on.")
