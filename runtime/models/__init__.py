"""Models that talk to real servers.

Each provider has a folder with its `model.py` (the public class), `request.py` (prompt to JSON) and
`reader.py` (response to reply). The files beside this one are what the providers share. A model
does no networking itself: each call is lent a connection from `runtime.transport`.
"""

from runtime.models.anthropic.model import AnthropicMessages
from runtime.models.local.embeddings import LocalEmbeddings
from runtime.models.openai.embeddings import OpenAIEmbeddings
from runtime.models.openai.model import OpenAIChat
from runtime.models.responses.model import OpenAIResponses
from runtime.transport.connections import HttpConnections

__all__ = [
    "AnthropicMessages",
    "HttpConnections",
    "LocalEmbeddings",
    "OpenAIChat",
    "OpenAIEmbeddings",
    "OpenAIResponses",
]
