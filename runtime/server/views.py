"""What callers see of sessions, messages and turns. A part that is not revealed is null."""

from collections.abc import Container, Mapping
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from runtime import (
    Attachment,
    EndEvent,
    InvalidInputError,
    Message,
    PendingCall,
    PromptMessage,
    Role,
    Turn,
    TurnStatus,
    Usage,
    Verdict,
)
from runtime.server.errors import MAX_FAULTS, FieldError, Problem, to_api_error
from runtime.server.waiting import pending_now

# Callers get a fixed text, since the stored error may be a provider's and quote the prompt.
_ERRORS = {
    TurnStatus.FAILED: "The turn failed.",
    TurnStatus.INTERRUPTED: "The turn was interrupted.",
}
_PRIVATE: Mapping[str, str] = {Role.SYSTEM: "system", Role.TOOL: "tools"}


class Body(BaseModel):
    """A request's body. An unknown field is refused, so that a misspelt one is not lost."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_few_unknown_fields(cls, body: Any) -> Any:
        """Each unknown field costs an error, and the response names only the first few."""
        if not isinstance(body, dict) or cls.model_config["extra"] != "forbid":
            return body
        known = cls.model_fields
        unknown = islice((name for name in body if name not in known), MAX_FAULTS)
        return {name: body[name] for name in (*known, *unknown) if name in body}


class Upload(Body):
    url: str = Field(description="A data URL with an image or a PDF. No other URL is fetched.")
    name: str | None = None


class BodyWithUploads(Body):
    attachments: Annotated[list[Upload], Field(fail_fast=True)] = []

    def decode(self) -> list[Attachment]:
        files = []
        for index, each in enumerate(self.attachments):
            try:
                files.append(Attachment.from_data_url(each.url, name=each.name))
            except InvalidInputError as error:
                raise FieldError(f"attachments.{index}", str(error)) from None
        return files


def _shown(role: str, text: str, reveal: Container[str]) -> str | None:
    return text if role not in _PRIVATE or _PRIVATE[role] in reveal else None


class SessionView(BaseModel):
    conversation: str
    title: str | None
    turns: int
    created_at: datetime
    updated_at: datetime


class CallView(BaseModel):
    id: str
    name: str
    arguments: str | None

    @classmethod
    def of(cls, call: Any, reveal: Container[str]) -> Self:
        return cls(id=call.id, name=call.name, arguments=_shown(Role.TOOL, call.arguments, reveal))


class PendingView(BaseModel):
    """A call that a turn waits for. A decision names it by `id`. `call_id` is the model's own."""

    id: str
    name: str
    arguments: str | None
    call_id: str
    kind: Literal["approval", "answer"]
    by: Literal["host", "user"]
    expires_at: datetime

    @classmethod
    def of(cls, call: PendingCall, reveal: Container[str]) -> Self:
        view = cls.model_validate(call, from_attributes=True)
        # Nobody can approve or run a call without seeing it.
        if call.by != "user":
            view.arguments = _shown(Role.TOOL, call.arguments, reveal)
        return view


class AttachmentView(BaseModel):
    id: str
    media_type: str
    name: str | None
    size: int


class PromptView(BaseModel):
    role: Role
    text: str | None
    tool_calls: list[CallView]
    tool_call_id: str | None
    is_error: bool
    attachments: list[AttachmentView] | None

    @classmethod
    def of(cls, message: Message | PromptMessage, reveal: Container[str]) -> Self:
        files = [
            AttachmentView.model_validate(a, from_attributes=True) for a in message.attachments
        ]
        text = _shown(message.role, message.text, reveal)
        return cls(
            role=message.role,
            text=text,
            tool_calls=[CallView.of(call, reveal) for call in message.tool_calls],
            tool_call_id=message.tool_call_id,
            is_error=message.is_error,
            attachments=None if text is None else files,
        )


class MessageView(PromptView):
    """`status`, `error` and `finish_reason` are those of the message's turn."""

    id: str
    turn: int
    status: TurnStatus
    error: str | None
    created_at: datetime
    reasoning: str | None
    replaces: int | None = Field(description="The turn that this one was sent in place of.")
    replaced_by: int | None = Field(description="The turn that now stands in place of this one.")
    author: str | None
    finish_reason: str | None

    @classmethod
    def stored(cls, message: Message, reveal: Container[str]) -> Self:
        return cls(
            **dict(PromptView.of(message, reveal)),
            id=message.id,
            turn=message.turn,
            status=message.status,
            error=_ERRORS.get(message.status),
            created_at=message.created_at,
            reasoning=message.reasoning if "reasoning" in reveal else None,
            replaces=message.replaces,
            replaced_by=message.replaced_by,
            author=message.author,
            finish_reason=message.finish_reason,
        )


class VerdictView(BaseModel):
    """Why a message is in the prompt, or which gate kept it out."""

    id: str | None
    role: str
    text: str | None
    reason: str
    gate: int | None

    @classmethod
    def of(cls, verdict: Verdict, reveal: Container[str]) -> Self:
        return cls(
            id=None if verdict.id is None else str(verdict.id),
            role=verdict.role,
            text=_shown(verdict.role, verdict.text, reveal),
            reason=verdict.reason,
            gate=verdict.gate,
        )


class ReplyView(BaseModel):
    text: str
    finish_reason: str
    usage: Usage


class TurnView(BaseModel):
    """A turn that has ended has a `reply` or an `error`, unless it was merged."""

    number: int
    status: TurnStatus
    reply: ReplyView | None
    error: Problem | None

    @classmethod
    async def of(cls, turn: Turn) -> Self:
        reply = problem = None
        if not (turn.status.is_open or turn.merged_into):
            try:
                reply = ReplyView.model_validate(await turn.result(), from_attributes=True)
            except Exception as error:
                problem = to_api_error(error).problem
        return cls(number=turn.number, status=turn.status, reply=reply, error=problem)


class WaitingTurnView(TurnView):
    """A turn that waits also has its undecided calls."""

    pending: list[PendingView]


class MergedTurnView(TurnView):
    """A turn that gave way names the later one that answers for it."""

    merged_into: int


AnyTurnView = WaitingTurnView | MergedTurnView | TurnView


async def view_of(turn: Turn, reveal: Container[str]) -> AnyTurnView:
    calls = await pending_now(turn)
    view = await TurnView.of(turn)
    if turn.merged_into:
        return MergedTurnView(**dict(view), merged_into=turn.merged_into)
    if view.status is not TurnStatus.WAITING:
        return view
    return WaitingTurnView(**dict(view), pending=[PendingView.of(each, reveal) for each in calls])


def view_at_end(end: EndEvent) -> AnyTurnView:
    view = TurnView(
        number=end.position.turn,
        status=end.status,
        reply=ReplyView.model_validate(end.reply, from_attributes=True) if end.reply else None,
        error=to_api_error(end.error).problem if end.error else None,
    )
    return MergedTurnView(**dict(view), merged_into=end.merged_into) if end.merged_into else view
