"""The names needed to write a model of one's own. docs/custom-models.md shows how."""

from runtime.values.messages import AttachmentRef, MessagePart, PromptMessage, Role, ToolCall, Usage
from runtime.values.model import (
    Completion,
    Connections,
    Endpoint,
    LlmCall,
    Model,
    Prompt,
    Response,
    Sink,
    ToolSpec,
)

__all__ = [
    "AttachmentRef",
    "Completion",
    "Connections",
    "Endpoint",
    "LlmCall",
    "MessagePart",
    "Model",
    "Prompt",
    "PromptMessage",
    "Response",
    "Role",
    "Sink",
    "ToolCall",
    "ToolSpec",
    "Usage",
]
