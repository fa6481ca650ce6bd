"""What is said in a conversation, as callers and models see it."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Any

from runtime.errors import InvalidInputError
from runtime.values.keys import SessionKey


class Role(StrEnum):
    """Whom a message is from."""

    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class TurnStatus(StrEnum):
    """How far a turn has come, or how it ended."""

    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    WAITING = "waiting"
    MERGED = "merged"

    @property
    def is_open(self) -> bool:
        """Whether the turn has yet to end."""
        return self in _OPEN_STATUSES


_OPEN_STATUSES = frozenset({TurnStatus.QUEUED, TurnStatus.RUNNING, TurnStatus.WAITING})
# Later prompts get all that was said in a turn which ended as one of these.
HEARD_STATUSES = frozenset({TurnStatus.COMPLETED, TurnStatus.CANCELLED, TurnStatus.MERGED})


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens as the server reported them. `input_tokens` includes `cached_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


NO_USAGE = Usage()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is the JSON text that it wrote."""

    id: str
    name: str
    arguments: str


_NOT_IN_A_NAME = re.compile("[^a-zA-Z0-9_-]")


def portable_name(name: str) -> str:
    """Return a tool's name as every provider takes it. A model can make up any name."""
    return _NOT_IN_A_NAME.sub("_", name[:64]) or "_"


# These are stored as parts too, but `PromptMessage` has a field for each.
_BUILT_IN_PARTS = ("tool_call", "tool_result", "reasoning", "opaque", "author")


@dataclass(frozen=True, slots=True)
class MessagePart:
    """Content beside a message's text. `fields` is JSON, which is kept whatever the `type` is."""

    type: str
    fields: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.type, str) or self.type in _BUILT_IN_PARTS:
            raise InvalidInputError(
                f"A part's type must be a string other than {', '.join(_BUILT_IN_PARTS)}."
            )
        if "type" in self.fields:
            raise InvalidInputError("A part cannot have a field named 'type'. Rename the field.")


def part_to_json(part: MessagePart) -> dict[str, Any]:
    return {"type": part.type, **part.fields}


def part_from_json(value: Mapping[str, Any]) -> MessagePart:
    fields = dict(value)
    return MessagePart(fields.pop("type", None), fields)


PDF = "application/pdf"
_ATTACHMENT = "attachment"


@dataclass(frozen=True, slots=True)
class AttachmentRef:
    """What a message holds of an attachment: everything but its bytes.

    Attributes:
        id: A hash of the bytes, by which `Session.attachment` and `Prompt.attachments` give them.
        media_type: A type of image, or application/pdf.
        name: The file name, if one was given.
        size: The number of bytes.
        tokens: An estimate of what it takes in a prompt.
    """

    id: str
    media_type: str
    name: str | None
    size: int
    tokens: int

    @property
    def is_image(self) -> bool:
        """Whether it is an image. Otherwise it is a PDF."""
        return self.media_type != PDF

    @property
    def placeholder(self) -> str:
        """The text that stands for it wherever the bytes are not sent."""
        kind = "image" if self.is_image else "PDF"
        return f"[{kind}: {self.name}]" if self.name else f"[{kind}]"


def attachment_part(ref: AttachmentRef) -> MessagePart:
    return MessagePart(_ATTACHMENT, asdict(ref))


def attachment_in(part: MessagePart) -> AttachmentRef | None:
    if part.type != _ATTACHMENT:
        return None
    return AttachmentRef(*(part.fields[name] for name in AttachmentRef.__match_args__))


@dataclass(frozen=True, slots=True)
class PromptMessage:
    """One message to or from a model.

    A tool's result has `tool_call_id`, and `is_error` if the tool failed. `opaque` is JSON that
    the model which wrote the message wants back; nothing else reads it. `parts` is any further
    content. `author` is who wrote it. In a prompt, `text` begins with that name already.
    """

    role: Role
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    reasoning: str = ""
    opaque: Mapping[str, Any] | None = None
    parts: tuple[MessagePart, ...] = ()
    author: str | None = None

    @property
    def attachments(self) -> tuple[AttachmentRef, ...]:
        """The images and PDFs among its parts. Only a user's message or a tool's result has any."""
        return tuple(filter(None, map(attachment_in, self.parts))) if self.parts else ()


def leave_out_attachments(message: PromptMessage, places: Collection[int]) -> PromptMessage:
    """Put a placeholder in the text for each of these, which index `message.attachments`."""
    if not places:
        return message
    parts, lines, place = [], [], -1
    for part in message.parts:
        ref = attachment_in(part)
        place += ref is not None
        if ref and place in places:
            lines.append(f"{ref.placeholder} (not shown)")
        else:
            parts.append(part)
    return replace(
        message, text="\n".join(filter(None, [*lines, message.text])), parts=tuple(parts)
    )


def plain_text(message: PromptMessage) -> str:
    """Its text, after a placeholder for each attachment, so that cutting it short keeps those."""
    if not message.parts:
        return message.text
    return " ".join([*(ref.placeholder for ref in message.attachments), message.text]).strip()


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def is_empty(message: PromptMessage) -> bool:
    """Whether the message says nothing. Reasoning does not count as saying something."""
    return not message.tool_calls and not message.parts and is_blank(message.text)


def last_said(messages: Sequence[PromptMessage]) -> str:
    """The assistant's last text among a turn's messages, which is the turn's reply."""
    said = (each.text for each in reversed(messages) if each.role is Role.ASSISTANT)
    return next((text for text in said if not is_blank(text)), "")


def is_placeholder(message: PromptMessage) -> bool:
    """Whether it is the blank reply that a front end saves before the real one."""
    return message.role is Role.ASSISTANT and is_empty(message)


def merge(neighbours: Sequence[PromptMessage]) -> PromptMessage:
    """Join the content of neighbours of one role. The other fields are those of the last."""
    text = "\n\n".join(each.text for each in neighbours if each.text)
    parts = tuple(part for each in neighbours for part in each.parts)
    authors = {each.author for each in neighbours}
    author = authors.pop() if len(authors) == 1 else None
    return replace(neighbours[-1], text=text, parts=parts, author=author)


# Stands between a tool's result and the next question, where a turn ended without a reply.
NO_REPLY = PromptMessage(Role.ASSISTANT, "[No reply was given.]")


def mend_rounds(messages: Iterable[PromptMessage]) -> Iterator[PromptMessage]:
    """Give each call a portable name, and put a reply between a result and a user's message."""
    previous = None
    for message in messages:
        if calls := message.tool_calls:
            if any(portable_name(call.name) != call.name for call in calls):
                mended = (ToolCall(c.id, portable_name(c.name), c.arguments) for c in calls)
                message = replace(message, tool_calls=tuple(mended))
        elif previous == Role.TOOL and message.role == Role.USER:
            yield NO_REPLY
        previous = message.role
        yield message


def fingerprint(question: PromptMessage) -> bytes:
    """Hash a question, to recognize a repeat of it. Hashes are stored, so this must not change."""
    if not question.parts:
        return hashlib.blake2b(question.text.encode(), digest_size=16).digest()
    content = json.dumps([question.text, *map(part_to_json, question.parts)], sort_keys=True)
    # `person` keeps it apart from the hash of a plain question whose text is this same JSON.
    return hashlib.blake2b(content.encode(), digest_size=16, person=b"parts").digest()


def signed_fingerprint(question: PromptMessage) -> bytes:
    """Its fingerprint and then a hash of its author, so that one speaker's is not another's."""
    if not question.author:
        return fingerprint(question)
    return fingerprint(question) + hashlib.blake2b(question.author.encode(), digest_size=8).digest()


def may_adopt(question: PromptMessage, saved: bytes | None) -> bool:
    """Whether `saved` is its signed fingerprint. With no author, it may be anyone's."""
    return saved is not None and saved.startswith(signed_fingerprint(question))


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """One message of a transcript. `status`, `error` and `finish_reason` are those of its turn.

    `replaces` is the turn that its own was sent in place of. `replaced_by` is the turn that now
    stands in place of its own, and is None unless the history was read with `replaced=True`.
    """

    id: str
    role: Role
    text: str
    turn: int
    status: TurnStatus
    created_at: datetime
    metadata: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    reasoning: str = ""
    attachments: tuple[AttachmentRef, ...] = ()
    replaces: int | None = None
    replaced_by: int | None = None
    author: str | None = None
    finish_reason: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole answer. `turn` is its turn's number, or None where nothing was stored.

    `output` is the validated value, if a type was asked for. `text` is then its JSON.
    Of all who get one turn's reply, `is_repeat` is false for the one that should deliver it.
    """

    text: str
    finish_reason: str
    usage: Usage
    turn: int | None = None
    output: Any = field(default=None, compare=False)
    is_repeat: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """One line of a list of sessions."""

    key: SessionKey
    title: str | None
    turns: int
    created_at: datetime
    updated_at: datetime

    @property
    def conversation(self) -> str:
        """The name to give to `Scope.session`."""
        return self.key.conversation
