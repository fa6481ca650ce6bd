"""What a turn's body is given. The built-in tool loop uses this and nothing else of the runtime."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from runtime.agent.threads import ToolThreads
from runtime.values.attachments import Attachment
from runtime.values.fallback import Fallback
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage
from runtime.values.model import Completion, Model
from runtime.values.progress import OpenCall, Progress


class DecisionRequest(NamedTuple):
    """A call that a person must approve, or that the client must run and answer."""

    call: OpenCall
    kind: Literal["approval", "answer"]
    by: Literal["host", "user"]
    expires: timedelta
    # An answer is cut to this length, like any result of its tool.
    max_chars: int


class TurnSuspended(Exception):
    """Ends the body but not its turn, which a later run carries on. A body must let it through.

    `wait` describes the decisions that the turn waits for. It is None for a hand-over.
    """

    def __init__(self, wait: Mapping[str, Any] | None = None) -> None:
        self.wait = wait


class TurnContext(Protocol):
    """A running turn. The body returns its reply, and the run stores that.

    `ask` and `start_call` begin a new step, so they raise `TurnSuspended` once the runtime is
    handing the turn over.
    """

    key: SessionKey
    number: int
    # What the caller passed as `context=`, or what was rebuilt in its place.
    context: Any
    # Bounds the threads of blocking work. They are not the host's.
    threads: ToolThreads
    # How far the turn had come when this run began.
    progress: Progress

    @property
    def messages(self) -> Sequence[PromptMessage]:
        """The question, and the steps that any attempt has committed."""

    async def ask(self, model: Model | Fallback) -> Completion:
        """Send the history and `messages` to a model. Readers get the reply as it arrives."""

    async def commit(self, message: PromptMessage, attachments: Sequence[Attachment] = ()) -> None:
        """Store a step: a reply that calls tools, or a tool's result.

        The write goes ahead even if this call is cancelled. If a result's `attachments` cannot be
        stored, its text is stored without them, and says why.
        """

    async def start_call(self, call: OpenCall) -> None:
        """Record that a call is about to run, if the turn can resume or wait."""

    async def wait_for(self, requests: Sequence[DecisionRequest]) -> NoReturn:
        """End this run. When all is decided the body is called again, with the new `progress`."""
