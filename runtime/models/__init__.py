"""Models that talk to real servers, and the connections that they borrow."""

from runtime.models.anthropic_messages import AnthropicMessages
from runtime.models.connections import HttpConnections
from runtime.models.local_embeddings import LocalEmbeddings
from runtime.models.openai_chat import OpenAIChat
from runtime.models.openai_embeddings import OpenAIEmbeddings

__all__ = [
    "AnthropicMessages",
    "HttpConnections",
    "LocalEmbeddings",
    "OpenAIChat",
    "OpenAIEmbeddings",
]
