"""What `HttpAgent` posts. Of its history, only the last question and what follows it are read."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from runtime.server.errors import FieldError
from runtime.server.frontends.intents import Choice, File, Result
from runtime.server.frontends.shapes import ClientTool, Objects, Shape, read

_REPLY_ROLES = ("assistant", "reasoning", "tool")


class _NamedTool(ClientTool):
    name: str


class _Text(Shape):
    text: str


class _Source(Shape):
    type: Literal["data", "url"]
    value: str
    media_type: str = Field("", alias="mimeType")


class _Media(Shape):
    source: _Source
    metadata: Any = None

    @property
    def file(self) -> File:
        url = self.source.value
        if self.source.type == "data":
            url = f"data:{self.source.media_type};base64,{url}"
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        return File(url, name if isinstance(name, str) else None)


class _Message(Shape):
    id: str
    content: str | Objects

    def parts(self, where: str) -> tuple[str, list[File]]:
        if isinstance(self.content, str):
            return self.content, []
        texts, files = [], []
        for index, part in enumerate(self.content):
            place = f"{where}.content.{index}"
            if part.get("type") == "text":
                texts.append(read(_Text, part, place).text)
            elif part.get("type") in ("image", "document"):
                files.append(read(_Media, part, place).file)
            else:
                raise FieldError(f"{place}.type", "A message has text, image and document parts.")
        return "\n\n".join(texts), files


class _ToolMessage(_Message):
    call_id: str = Field(alias="toolCallId")
    error: str | None = None


class _Context(Shape):
    description: str
    value: str


class _Resume(Shape):
    id: str = Field(alias="interruptId")
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Approval(Shape):
    approved: bool
    reason: str = ""


APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class RunPost(Shape):
    thread_id: str = Field(alias="threadId", description="The conversation.")
    run_id: str = Field(alias="runId", max_length=256)
    messages: Objects
    tools: Objects | None = Field(None, description="Front-end tools. The host may ignore them.")
    context: Objects | None = Field(None, description="The host may ignore it.")
    resume: Objects | None = None
    props: Any = Field(
        None, alias="forwardedProps", description='`{"regenerate": true}` asks for another reply.'
    )

    @property
    def regenerates(self) -> bool:
        return isinstance(self.props, dict) and self.props.get("regenerate") is True

    def last_question(self, before: int | None = None) -> int | None:
        """Return the index of the last user's message, of those before that index."""
        indexes = reversed(range(len(self.messages) if before is None else before))
        return next((at for at in indexes if self.messages[at].get("role") == "user"), None)

    def has_reply(self, question: int) -> bool:
        return any(each.get("role") in _REPLY_ROLES for each in self.messages[question + 1 :])

    def without_reply(self, question: int) -> list[dict[str, Any]]:
        later = self.messages[question + 1 :]
        kept = (each for each in later if each.get("role") not in _REPLY_ROLES)
        return [*self.messages[: question + 1], *kept]

    def reasoning_ids(self, question: int) -> list[str]:
        ids = (m.get("id") for m in self.messages[question + 1 :] if m.get("role") == "reasoning")
        return [id for id in ids if isinstance(id, str)]

    def question(self, index: int) -> tuple[str, str, list[File]]:
        """Return its id, its text and its files."""
        where = f"messages.{index}"
        message = read(_Message, self.messages[index], where)
        return message.id, *message.parts(where)

    def choices(self, *, cancelled: bool = True) -> Iterator[Choice]:
        """An interrupt that was cancelled is denied, or with `cancelled=False` left out."""
        for index, each in enumerate(self.resume or ()):
            entry = read(_Resume, each, f"resume.{index}")
            if entry.status == "resolved":
                answer = read(_Approval, entry.payload, f"resume.{index}.payload")
                yield Choice(entry.id, answer.approved, answer.reason)
            elif cancelled:
                yield Choice(entry.id, approved=False)

    def results(self, question: int, before: int | None = None) -> Iterator[Result]:
        """Those of the reply's last round, since the turn cannot be waiting in an earlier one."""
        for index in reversed(range(question + 1, before or len(self.messages))):
            message, where = self.messages[index], f"messages.{index}"
            if message.get("toolCalls"):
                return
            if message.get("role") == "tool":
                sent = read(_ToolMessage, message, where)
                text, files = sent.parts(where)
                if files:
                    raise FieldError(f"{where}.content", "A front-end tool's result is text.")
                yield Result(sent.call_id, sent.error or text, bool(sent.error))

    def declared_tools(self) -> list[dict[str, Any]]:
        return [dict(read(_NamedTool, t, f"tools.{at}")) for at, t in enumerate(self.tools or ())]

    def instructions(self) -> str | None:
        texts = [
            read(_Message, message, f"messages.{at}").parts(f"messages.{at}")[0]
            for at, message in enumerate(self.messages)
            if message.get("role") in ("system", "developer")
        ]
        for at, each in enumerate(self.context or ()):
            context = read(_Context, each, f"context.{at}")
            texts.append(f"{context.description}:\n{context.value}")
        return "\n\n".join(filter(None, texts)) or None
