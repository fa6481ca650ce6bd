"""Thousands of isolated, durable, streaming LLM conversations inside your async server."""

from runtime.actors.actor import Actor, ThreadActor
from runtime.actors.ref import ActorRef
from runtime.actors.restart import RestartPolicy
from runtime.actors.supervisor import Supervisor, open_supervisor
from runtime.actors.timer import Timer
from runtime.agent.agent import Agent, Handler
from runtime.agent.approval import Approval
from runtime.agent.body import ModelSlot, PromptTurn, RoundCall, TurnContext
from runtime.agent.mcp.server import McpServer
from runtime.agent.remote import llm_task
from runtime.agent.signatures import ToolContext
from runtime.agent.tool import Tool, ToolError
from runtime.assembly.handle import Runtime, Statistics
from runtime.assembly.opening import open_runtime
from runtime.errors import (
    ClosedError,
    ConflictError,
    InvalidInputError,
    ModelError,
    NotAllowedError,
    NotFoundError,
    OutcomeUnknownError,
    OverloadedError,
    QuotaExceededError,
    SessionBusyError,
    SessionRuntimeError,
    StorageError,
    TurnCancelledError,
    WrongThreadError,
)
from runtime.memory.budget import TokenBudget
from runtime.memory.kinds import RollingSummary, SlidingWindow
from runtime.memory.preview import Preview, Verdict
from runtime.memory.recall import Recall
from runtime.memory.rows import build_prompt
from runtime.models.anthropic.model import AnthropicMessages
from runtime.models.apis import model_for
from runtime.models.local.embeddings import LocalEmbeddings
from runtime.models.openai.embeddings import OpenAIEmbeddings
from runtime.models.openai.model import OpenAIChat
from runtime.models.responses.model import OpenAIResponses
from runtime.pool.execution import current_task
from runtime.pool.handle import TaskHandle
from runtime.pool.pool import TaskPool, TaskRunner, open_pool
from runtime.pool.task import TaskCall, TaskCancelledError, TaskError, task
from runtime.recall.finder import Hit
from runtime.sessions.feeds.changes import ChangeFeed
from runtime.sessions.feeds.session import SessionFeed
from runtime.sessions.resume import Resume
from runtime.sessions.scanning import WaitingTurn
from runtime.sessions.scope import Scope
from runtime.sessions.session import Session
from runtime.sessions.turn import ReplyStream, Turn
from runtime.values.attachments import Attachment
from runtime.values.charges import Charge, QuotaStatus
from runtime.values.events import (
    DecisionEvent,
    EndEvent,
    Event,
    PendingCall,
    Position,
    ReasoningEvent,
    RestartEvent,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    WaitingEvent,
)
from runtime.values.fallback import Fallback
from runtime.values.feeds import Change, SessionDeletedEvent, SessionEvent, TurnStartedEvent
from runtime.values.identity import BadIdentityError, Identity
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits, Priority, Quota, RateLimit, TenantLimit
from runtime.values.messages import (
    AttachmentRef,
    Message,
    PromptMessage,
    Reply,
    Role,
    SessionInfo,
    TurnStatus,
    Usage,
)
from runtime.values.model import LlmCall, Prompt
from runtime.values.observing import (
    Call,
    CallObservation,
    CallOutcome,
    Observation,
    Observer,
    Operation,
    Outcome,
)
from runtime.values.reminders import Reminder

__all__ = [
    "Actor",
    "ActorRef",
    "Agent",
    "AnthropicMessages",
    "Approval",
    "Attachment",
    "AttachmentRef",
    "BadIdentityError",
    "Call",
    "CallObservation",
    "CallOutcome",
    "Change",
    "ChangeFeed",
    "Charge",
    "ClosedError",
    "ConflictError",
    "DecisionEvent",
    "EndEvent",
    "Event",
    "Fallback",
    "Handler",
    "Hit",
    "Identity",
    "InvalidInputError",
    "Limits",
    "LlmCall",
    "LocalEmbeddings",
    "McpServer",
    "Message",
    "ModelError",
    "ModelSlot",
    "NotAllowedError",
    "NotFoundError",
    "Observation",
    "Observer",
    "OpenAIChat",
    "OpenAIEmbeddings",
    "OpenAIResponses",
    "Operation",
    "Outcome",
    "OutcomeUnknownError",
    "OverloadedError",
    "PendingCall",
    "Position",
    "Preview",
    "Priority",
    "Prompt",
    "PromptMessage",
    "PromptTurn",
    "Quota",
    "QuotaExceededError",
    "QuotaStatus",
    "RateLimit",
    "ReasoningEvent",
    "Recall",
    "Reminder",
    "Reply",
    "ReplyStream",
    "RestartEvent",
    "RestartPolicy",
    "Resume",
    "Role",
    "RollingSummary",
    "RoundCall",
    "Runtime",
    "Scope",
    "Session",
    "SessionBusyError",
    "SessionDeletedEvent",
    "SessionEvent",
    "SessionFeed",
    "SessionInfo",
    "SessionKey",
    "SessionRuntimeError",
    "SlidingWindow",
    "Statistics",
    "StorageError",
    "Supervisor",
    "TaskCall",
    "TaskCancelledError",
    "TaskError",
    "TaskHandle",
    "TaskPool",
    "TaskRunner",
    "TenantLimit",
    "TextEvent",
    "ThreadActor",
    "Timer",
    "TokenBudget",
    "Tool",
    "ToolCallEvent",
    "ToolContext",
    "ToolError",
    "ToolResultEvent",
    "Turn",
    "TurnCancelledError",
    "TurnContext",
    "TurnStartedEvent",
    "TurnStatus",
    "Usage",
    "Verdict",
    "WaitingEvent",
    "WaitingTurn",
    "WrongThreadError",
    "build_prompt",
    "current_task",
    "llm_task",
    "model_for",
    "open_pool",
    "open_runtime",
    "open_supervisor",
    "task",
]
