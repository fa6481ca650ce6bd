"""The contract between the runtime and a model.

A model is immutable and holds no connection. It renders a prompt to text, and runs that text
once. Waiting for a slot and retrying are the runtime's work, so that a wait holds no slot.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from runtime.errors import ErrorKind, ModelError
from runtime.values.limits import RateLimit
from runtime.values.messages import PromptMessage, Usage


@dataclass(frozen=True, slots=True)
class LlmCall:
    """A model call as a task: an opaque id, and the whole request already rendered."""

    session_id: str
    text: str

    def to_json(self) -> str:
        """Serialize the call, to send it to another process."""
        return json.dumps({"session_id": self.session_id, "text": self.text})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a call that `to_json` wrote."""
        return cls(**json.loads(text))


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What a provider's rate limit applies to. `credential` is a hash, never the key itself."""

    base_url: str
    model: str
    credential: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a model is asked.

    Only the first message can be a system message, no two user or assistant messages are
    neighbours, every tool call has a valid name and is followed by its result, and no user message
    follows a result. By the time a model renders it, `attachments` has the bytes of each of its
    messages' attachments, by id. `output` is the JSON Schema of an object that the final answer
    should fit. The system message states it too.
    """

    messages: tuple[PromptMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    attachments: Mapping[str, bytes] = field(
        default_factory=dict, repr=False, hash=False, kw_only=True
    )
    output: Mapping[str, Any] | None = field(default=None, hash=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Completion:
    """A model's whole answer. Its text and reasoning are exactly what the sink was given."""

    message: PromptMessage
    finish_reason: str
    usage: Usage


class EmptyReplyError(ModelError):
    """A model finished with no text and no call. After a tool round, a turn may accept that."""

    completion: Completion

    @classmethod
    def of(cls, completion: Completion, message: str) -> Self:
        error = cls(message, kind=ErrorKind.INCOMPLETE)
        error.completion = completion
        return error


class Sink(Protocol):
    """Takes a reply as it arrives, in non-empty pieces of valid Unicode.

    What a method raises must pass through the model unchanged.
    """

    @property
    def max_bytes(self) -> int:
        """The most that a reply may hold. A model bounds its own buffers by it."""

    def text(self, piece: str) -> None:
        """Pass on the next piece of the reply."""

    def reasoning(self, piece: str) -> None:
        """Pass on the next piece of the model's reasoning."""


class Response(Protocol):
    """An HTTP response whose head has arrived, and whose body is read piece by piece."""

    @property
    def status(self) -> int:
        """The HTTP status code."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers, by their names in lower case."""

    async def read(self) -> bytes:
        """Return the next bytes of the body, or none at its end."""


class PushingResponse(ABC):
    """A `Response` that can also hand its body over as it arrives, with no task to wake."""

    @abstractmethod
    async def push_to(self, take: Callable[[bytes, float], None]) -> None:
        """Call `take` with each piece of the body and the loop's time, until no more can come.

        `take` runs outside any task, in a copy of the caller's context, and never once the
        caller is cancelled. What it raises is raised here. Afterwards, `read` tells whether the
        body ended or was cut.
        """


class Connections(Protocol):
    """HTTP connections that the runtime lends. A network fault raises `ModelError`."""

    def post(
        self, url: str, headers: Mapping[str, str], body: bytes, *, connect_timeout: float
    ) -> AbstractAsyncContextManager[Response]:
        """Send a request. Leaving before the body has ended closes the socket."""


class Model(Protocol):
    """What the runtime needs of a model. Any object with these members will do.

    A model is immutable and holds no connection. The runtime calls `render`, waits for a slot,
    calls `run`, and retries if that fails. docs/custom-models.md has examples.
    """

    @property
    def endpoint(self) -> Endpoint:
        """Where calls go. Models with equal endpoints share one rate limit."""

    @property
    def rate_limit(self) -> RateLimit | None:
        """The caps of `endpoint`."""

    @property
    def max_retries(self) -> int:
        """How often a retryable failure is tried again, as long as nothing was shown."""

    @property
    def max_tokens(self) -> int | None:
        """The most tokens in a reply. A `TokenBudget` leaves this much room for it."""

    def render(self, prompt: Prompt) -> str:
        """Return the whole request. It must hold no credential."""

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        """Make one attempt. A failure, or a reply with no text and no call, is a `ModelError`."""
