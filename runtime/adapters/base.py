"""What the adapters share. Like them, it uses the public API alone."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypedDict, Unpack

import anyio
import sniffio

from runtime import (
    Approval,
    Handler,
    InvalidInputError,
    ModelError,
    PromptTurn,
    RateLimit,
    Recall,
    Role,
    RollingSummary,
    SlidingWindow,
    TokenBudget,
    TurnContext,
)

TOOL_FAILED = "The tool failed. It may or may not have taken effect."
# How long a framework gets to clean up after its turn was stopped.
_CLEAN_UP_SECONDS = 5.0
_KIND_OF_STATUS = {401: "auth", 402: "quota", 403: "auth", 408: "timeout", 429: "rate_limit"}


class AdapterOptions(TypedDict, total=False):
    """The options of every adapter.

    Attributes:
        repeatable: The names of the tools that may run again after they were cut short.
        approval: Who decides when the framework pauses for approval, and for how long it waits.
        rate_limit: The caps on the calls to each of the agent's models.

    The others are those of a `Handler`. `system` is added to the agent's own instructions.
    """

    repeatable: Collection[str]
    approval: Approval
    rate_limit: RateLimit | None
    system: str | None
    memory: RollingSummary | SlidingWindow
    budget: TokenBudget | None
    recall: Recall | None
    output: Any
    name: str


class Adapter(Handler):
    """A `Handler` whose body is `_run`, which a subclass writes for its framework."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        settings: dict[str, Any] = dict(options)
        if unknown := settings.keys() - AdapterOptions.__optional_keys__:
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}.")
        repeatable = settings.pop("repeatable", ())
        if isinstance(repeatable, str) or not all(isinstance(name, str) for name in repeatable):
            raise InvalidInputError("repeatable must be a list of the names of tools.")
        self._repeatable = frozenset(repeatable)
        self._approval: Approval = settings.pop("approval", Approval())
        if not isinstance(self._approval, Approval) or self._approval.when is not None:
            raise InvalidInputError(
                "approval must be an Approval with no `when`. The agent says which calls need one."
            )
        self._rate_limit: RateLimit | None = settings.pop("rate_limit", None)
        if not isinstance(self._rate_limit, RateLimit | None):
            raise InvalidInputError("rate_limit must be a RateLimit.")
        super().__init__(self._run_in_own_task, **settings)

    async def _run(self, turn: TurnContext) -> Any:
        raise NotImplementedError

    async def _run_in_own_task(self, turn: TurnContext) -> Any:
        """A cancel scope would cancel every `await` of a framework's clean-up, and leak its tasks.

        So the framework has a task of its own, which is cancelled once, as asyncio code expects.
        """
        if (library := sniffio.current_async_library()) != "asyncio":
            raise InvalidInputError(
                f"{type(self).__name__} needs asyncio, because its framework does, "
                f"but the runtime was opened on {library}."
            )
        task = asyncio.create_task(self._run_without_exiting(turn))
        try:
            await asyncio.wait([task])
        finally:
            if task.cancel():
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
                with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
                    await asyncio.wait([task])
        return task.result()

    async def _run_without_exiting(self, turn: TurnContext) -> Any:
        try:
            return await self._run(turn)
        except SystemExit as error:  # It would stop the event loop.
            raise RuntimeError("The agent tried to end the process.") from error

    async def _wait_for(
        self, turn: TurnContext, approvals: Sequence[str], answers: Sequence[str] = ()
    ) -> NoReturn:
        by, expires = self._approval.by, self._approval.expires
        await turn.wait_for(approvals=approvals, answers=answers, by=by, expires=expires)


def joined_turns(turn: TurnContext) -> list[PromptTurn]:
    """Return `turn.turns`, with each unanswered question joined to the question after it.

    A burst or an early cancel leaves such questions. Frameworks send them as they are, and a strict
    server refuses two user messages in a row.
    """
    joined: list[PromptTurn] = []
    for source in turn.turns:
        question, *rest = source.messages
        is_after_a_question = joined and [m.role for m in joined[-1].messages] == [Role.USER]
        if is_after_a_question and question.role is Role.USER:
            [earlier] = joined.pop().messages
            text = "\n\n".join(filter(None, (earlier.text, question.text)))
            question = replace(question, text=text, parts=earlier.parts + question.parts)
        joined.append(replace(source, messages=[question, *rest]))
    return joined


def has_cut_a_call_short(turn: TurnContext) -> bool:
    """Whether a run failed beside a running tool. Only its caller may then have it run again."""
    return any(call.state in ("started", "unknown") for call in turn.calls)


def model_error(model: str, status: int | None, retry_after: str | None = None) -> ModelError:
    """Return the error for a framework's failed request. `status` is None if no response came.

    Raise it inside the slot, so that a 429 pauses the model's other calls. It leaves out the
    server's words, which may quote a key, so raise it `from` the framework's error.
    """
    if status is None:
        return ModelError(f"The model {model} could not be reached.", kind="unavailable")
    kind = _KIND_OF_STATUS.get(status, "bad_request" if 400 <= status < 500 else "unavailable")
    seconds = float(retry_after) if retry_after and retry_after.isdecimal() else None
    message = f"The model {model} answered with status {status}."
    return ModelError(message, kind=kind, status=status, retry_after=seconds)
