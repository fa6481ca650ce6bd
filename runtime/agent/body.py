"""What a turn's body is given. The built-in tool loop uses this and nothing else of the runtime."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, NoReturn, Protocol, Self

from runtime.agent.approval import DEFAULT_EXPIRY
from runtime.errors import ModelError
from runtime.values.fallback import Fallback
from runtime.values.keys import SessionKey
from runtime.values.limits import RateLimit
from runtime.values.messages import AttachmentRef, PromptMessage, ToolCall, Usage
from runtime.values.model import Completion, Endpoint, Model
from runtime.values.progress import CallState
from runtime.values.records import Kept


class TurnSuspended(Exception):
    """Ends the body but not its turn, which a later run carries on.

    `wait` describes the decisions that the turn waits for. It is None for a hand-over.
    """

    def __init__(self, wait: Mapping[str, Any] | None = None) -> None:
        self.wait = wait


@dataclass(frozen=True, slots=True)
class RoundCall:
    """A tool call of a turn's latest round, and how far it has come.

    Attributes:
        id: The model's id for the call.
        name: The tool's name.
        arguments: The JSON text that the model wrote.
        state: "not_started", "approved" (and not started since), "started", "finished", or
            "unknown" if it may have run in an attempt that ended.
        result: Once it is finished: what the tool returned, the client's answer, or an error such
            as a denial.
    """

    id: str
    name: str
    arguments: str
    state: CallState
    result: PromptMessage | None = None


@dataclass(frozen=True, slots=True)
class PromptTurn:
    """One turn of a prompt: its `number`, and those of its `messages` that passed the gates."""

    number: int
    messages: Sequence[PromptMessage]
    _kept: Kept = field(default=(), repr=False)

    def kept(self, name: str) -> list[Any]:
        """Return the values that its body kept under `name`, oldest first.

        There are none for an earlier turn that did not complete, or that another agent took.
        """
        return [json.loads(text) for each, text in self._kept if each == name]


class ModelSlot(Protocol):
    """A place in the pool for one model call, which is held during an `async with`."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

    def report_usage(self, usage: Usage) -> None:
        """Count the call's tokens for the turn, and charge them in place of the estimate."""


class TurnContext(Protocol):
    """A running turn, as the body of a `Handler` sees it. docs/handlers.md has examples.

    A body is called again from its top after a retry, a crash, a hand-over or a decision. It finds
    what it had done in `step`, `calls` and `kept`.

    When the turn must wait, is handed over or cannot be stored, a method raises to end the body.
    Catching that changes nothing: the next step raises it again, and the body's reply is ignored.
    """

    @property
    def key(self) -> SessionKey:
        """The turn's session."""

    @property
    def number(self) -> int:
        """The turn's number in its session."""

    @property
    def question(self) -> str:
        """The text that the user sent."""

    @property
    def author(self) -> str | None:
        """Who sent it, if the caller passed `author=`."""

    @property
    def context(self) -> Any:
        """What the caller passed as `context=`, or what `Resume.context` made in its place."""

    @property
    def output(self) -> Any:
        """The type that the reply must have, or None for text."""

    @property
    def messages(self) -> Sequence[PromptMessage]:
        """The prompt: a system message, the window, the question and the turn's steps so far."""

    @property
    def system(self) -> str:
        """The system prompt, the turn's instructions and the recap. It goes with `turns`."""

    @property
    def turns(self) -> Sequence[PromptTurn]:
        """The prompt turn by turn, with what each one kept. The last is this turn.

        Its first message is the question, with its attachments and with what recall found. Unlike
        `messages`, it has no stand-in for the result of a call that is not finished.
        """

    async def attachment(self, ref: AttachmentRef) -> bytes | None:
        """Return the bytes of one of a message's `attachments`, or None if they are gone.

        Past 1 MiB, and outside a slot, the turn waits for its tenant's share of memory.
        """

    def shorten_history(self, error: ModelError) -> bool:
        """Cut the history of `messages` and `turns`, after your own client got `error` for them.

        If it returns True, build the prompt and try again. Kept values that were not stored yet are
        dropped, as for a retry. If the body then returns, later turns start with the smaller size.
        It returns False if less history cannot help, or if the reply has begun.
        """

    def text(self, piece: str) -> None:
        """Add to the reply. Readers get it at once, or with an `output` type once it is valid."""

    def reasoning(self, piece: str) -> None:
        """Add to the reasoning that goes with the reply."""

    async def end_message(self) -> None:
        """Store the text so far as a message of its own, so that it is not part of the reply."""

    async def ask(self, model: Model | Fallback) -> Completion:
        """Send `messages` and the handler's tools to a model, and write its answer as the reply.

        It takes its own slot, retries, and falls back. Earlier text becomes a message of its own.
        """

    def model_slot(
        self,
        model: str | Endpoint | None = None,
        *,
        rate_limit: RateLimit | None = None,
        tokens: int | None = None,
    ) -> ModelSlot:
        """Wait for a fair slot under the tenant's limits. Hold it for one model call and no more.

        A slot that is entered inside another of this turn shares that one. A `ModelError` of the
        kind "rate_limit" that leaves the block pauses the model's other calls.

        Args:
            model: The model's name or endpoint. By default it is the handler's name.
            rate_limit: The caps that all calls to `model` share.
            tokens: What to charge until usage is reported. By default it is the prompt's size.
        """

    def report_usage(self, usage: Usage, model: str) -> None:
        """Count the tokens of a call that had no slot."""

    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, repeatable: bool = False
    ) -> Any:
        """Call `function(*args)` at most once in this turn, and return its result as JSON values.

        The start is stored first and the result afterwards, and a later attempt gets the stored
        result. A step that started and has no result raises `OutcomeUnknownError`, unless it is
        `repeatable`. Each step needs its own name. A sync function runs on a thread.
        """

    def keep(self, name: str, value: Any) -> None:
        """Add a JSON value to the turn's private state.

        It is stored in one commit with whatever comes next: a step, a round, a call's start or
        result, a wait, a `flush` or the finished reply. If nothing does, it is lost.
        """

    async def flush(self) -> None:
        """Store the values that were kept, now."""

    def kept(self, name: str) -> list[Any]:
        """Return the values that any attempt at this turn kept under `name`, oldest first."""

    async def find_kept(self, name: str) -> list[Any]:
        """Return the values of the latest completed turn that kept any under `name`.

        If no recent turn did, it reads storage as far back as it takes, which may be all of it.
        """

    @property
    def rounds(self) -> int:
        """The rounds of tool calls since a caller last sent the request."""

    @property
    def calls(self) -> Sequence[RoundCall]:
        """The calls of the latest round, whichever attempt began it."""

    async def begin_round(self, calls: Sequence[ToolCall]) -> None:
        """Store a model's tool calls with the text before them, and show them to readers.

        The calls of the round before must be finished. Ids that repeat within `calls` are renamed.
        """

    async def run_tools(self) -> None:
        """Finish the round's calls with the handler's tools, and wait for decisions they need."""

    async def start_call(self, call_id: str, *, repeatable: bool = False) -> PromptMessage | None:
        """Record that a call is about to run, and return None. Then run it, and `finish_call`.

        If the call must not run, return its result. One that may have run before is given an error
        result which says so, unless it is `repeatable`.
        """

    async def finish_call(self, call_id: str, result: Any, *, is_error: bool = False) -> None:
        """Store what a call returned, as for a `Tool`. If it has a result already, that stands.

        A call that is refused without running needs no `start_call`.
        """

    async def wait_for(
        self,
        *,
        approvals: Sequence[str] = (),
        answers: Sequence[str] = (),
        by: Literal["host", "user"] = "host",
        expires: timedelta = DEFAULT_EXPIRY,
    ) -> NoReturn:
        """End the body, and make the turn wait. It is called again when all is decided.

        Each of these calls is then "approved", or "finished" by a denial or an answer.

        Args:
            approvals: The ids of calls that someone must approve.
            answers: The ids of calls that the client must answer.
            by: Who may approve, as in `Approval`.
            expires: How long the turn waits before it is cancelled.
        """
