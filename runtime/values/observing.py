"""What an observer is told of turns, model calls and tool calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from runtime.values.identity import Identity
from runtime.values.messages import NO_USAGE, Reply, TurnStatus, Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """What an observer is asked to watch: a turn, or a stateless call if `conversation` is None.

    `messages` are those that the caller gave, each with `role` and `content`. `model` is None if
    an agent factory is yet to choose. `route` is "direct" unless `Runtime.observe` named another,
    as each route of `ChatApi` does. The route "resumed" is the rest of a turn that this process
    has adopted or has taken the last decision on, and has no messages. Nor has a regeneration.
    """

    route: Literal["turns", "gateway", "openai", "ai-sdk", "ag-ui", "direct", "resumed"] | str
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
    the request's id named a turn that another request began. Do not count its usage again.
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

That is entered and left in one copy of the caller's context variables, and the turn's own code sees
those that it sets. An observer that also has a method `observe_call(call)` is told of each `Call`.
The method returns a context manager that gives a `CallObservation`.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One attempt at a model call, from when it has its slot, or one run of a tool.

    Attributes:
        kind: "model" or "tool".
        name: The model's name, or the tool's.
        tenant: On whose behalf it is made.
        user: Which of the tenant's users.
        purpose: "turn", "summary", "embedding", "complete" or "task".
        id: A tool call's id.
        arguments: A tool call's arguments, as JSON.
    """

    kind: Literal["model", "tool"]
    name: str
    tenant: str
    user: str
    purpose: str = "turn"
    id: str | None = None
    arguments: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class CallOutcome:
    """How a call ended. A tool that failed has no `error`, and its `result` says what went wrong.

    `usage` is what the model's server reported. A turn's reply counts the same tokens, so add up
    one or the other.
    """

    status: Literal["completed", "failed", "cancelled"]
    error: Exception | None = None
    usage: Usage = NO_USAGE
    finish_reason: str | None = None
    result: str | None = field(default=None, repr=False)


class CallObservation(Protocol):
    """Is told how one call ends. It runs on the event loop, and must not block."""

    def end(self, outcome: CallOutcome) -> None:
        """Called exactly once, however the call ends."""
