"""What `useChat` posts. Of its history, only the message that it acts on is read."""

from typing import Annotated, Any, Literal

from pydantic import Field

from runtime.server.errors import FieldError
from runtime.server.frontends.intents import Choice, File, Result
from runtime.server.frontends.shapes import ClientTool, Objects, Shape, read


class _Text(Shape):
    text: str


class _File(Shape):
    url: str
    filename: str | None = None


class _Approval(Shape):
    id: str
    approved: bool
    reason: str | None = None


class _Responded(Shape):
    approval: _Approval


class _Output(Shape):
    call_id: str = Field(alias="toolCallId")
    output: Any = None
    error: str = Field("", alias="errorText")


class ClientMessage(Shape):
    id: str
    role: Literal["user", "assistant"]
    parts: Objects

    def content(self, where: str) -> tuple[str, list[File]]:
        texts, files = [], []
        for index, part in enumerate(self.parts):
            kind, place = str(part.get("type")), f"{where}.parts.{index}"
            if kind == "text":
                texts.append(read(_Text, part, place).text)
            elif kind == "file":
                file = read(_File, part, place)
                files.append(File(file.url, file.filename))
            elif not kind.startswith("data-"):  # Those are for the app, and not for a model.
                raise FieldError(f"{place}.type", "A question has only text and file parts.")
        return "\n\n".join(texts), files

    def decisions(self, where: str) -> list[Choice | Result]:
        """Those of its last step, since the turn cannot be waiting in an earlier one."""
        found: list[Choice | Result] = []
        for index, part in reversed(list(enumerate(self.parts))):
            state, place = part.get("state"), f"{where}.parts.{index}"
            if part.get("type") == "step-start":
                break
            if state == "approval-responded":
                approval = read(_Responded, part, place).approval
                found.append(Choice(approval.id, approval.approved, approval.reason or ""))
            elif state in ("output-available", "output-error"):
                sent, is_error = read(_Output, part, place), state == "output-error"
                found.append(
                    Result(sent.call_id, sent.error if is_error else sent.output, is_error)
                )
        return found[::-1]


class ChatPost(Shape):
    id: str = Field(description="The conversation.")
    messages: Annotated[Objects, Field(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(None, alias="messageId")
    tools: dict[str, Any] | None = Field(
        None, description="Tools that the client runs, by name. The host may ignore them."
    )

    def subject(self) -> tuple[ClientMessage, str]:
        """Return the message that the request is about, and its place for an error."""
        index = len(self.messages) - 1
        if self.trigger == "submit-message" and self.message_id is not None:
            # Version 7 can decide on a reply that is not the last message.
            named = (
                at for at in range(index, -1, -1) if self.messages[at].get("id") == self.message_id
            )
            index = next(named, index)
        where = f"messages.{index}"
        return read(ClientMessage, self.messages[index], where), where

    def declared_tools(self) -> list[dict[str, Any]]:
        return [
            {"name": name, **dict(read(ClientTool, tool, f"tools.{name[:64]}"))}
            for name, tool in (self.tools or {}).items()
        ]
