"""What is said in a conversation, as callers and models see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from runtime.values.keys import SessionKey


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class TurnStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"

    @property
    def is_open(self) -> bool:
        return self is TurnStatus.QUEUED or self is TurnStatus.RUNNING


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


@dataclass(frozen=True, slots=True)
class PromptMessage:
    """One message to or from a model.

    A tool's result has `tool_call_id`, and `is_error` if the tool failed. `opaque` is JSON that
    the model which wrote the message wants back; nothing else reads it.
    """

    role: Role
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    reasoning: str = ""
    opaque: Mapping[str, Any] | None = None


def is_placeholder(message: PromptMessage) -> bool:
    """Whether it is the blank reply that a front end saves before the real one."""
    return message.role is Role.ASSISTANT and not message.tool_calls and not message.text.strip()


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """One message of a transcript. `status` and `error` are those of its turn."""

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


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole answer. `turn` is its turn's number, or None where nothing was stored."""

    text: str
    finish_reason: str
    usage: Usage
    turn: int | None = None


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
        return self.key.conversation
