"""Thousands of isolated, durable, streaming LLM conversations inside your async server."""

from runtime.agent.agent import Agent
from runtime.assembly.handle import Runtime, Statistics
from runtime.assembly.opening import open_runtime
from runtime.memory.window import SlidingWindow
from runtime.models.openai_chat import OpenAIChat
from runtime.sessions.scope import Scope
from runtime.sessions.session import Session
from runtime.sessions.turn import ReplyStream, Turn
from runtime.values.errors import (
    ClosedError,
    ConflictError,
    InvalidInputError,
    ModelError,
    NotFoundError,
    OverloadedError,
    SessionBusyError,
    SessionRuntimeError,
    StorageError,
    TurnCancelledError,
    WrongThreadError,
)
from runtime.values.events import EndEvent, Event, ReasoningEvent, TextEvent
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits
from runtime.values.messages import Message, Reply, Role, SessionInfo, TurnStatus, Usage
from runtime.values.model import LlmCall, Prompt

__all__ = [
    "Agent",
    "ClosedError",
    "ConflictError",
    "EndEvent",
    "Event",
    "InvalidInputError",
    "Limits",
    "LlmCall",
    "Message",
    "ModelError",
    "NotFoundError",
    "OpenAIChat",
    "OverloadedError",
    "Prompt",
    "ReasoningEvent",
    "Reply",
    "ReplyStream",
    "Role",
    "Runtime",
    "Scope",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "SessionKey",
    "SessionRuntimeError",
    "SlidingWindow",
    "Statistics",
    "StorageError",
    "TextEvent",
    "Turn",
    "TurnCancelledError",
    "TurnStatus",
    "Usage",
    "WrongThreadError",
    "open_runtime",
]
