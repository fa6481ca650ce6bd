"""What a turn's body is given. The built-in tool loop uses this and nothing else of the runtime."""

from collections.abc import Sequence
from typing import Any, Protocol

import anyio

from runtime.values.fallback import Fallback
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage
from runtime.values.model import Completion, Model


class TurnContext(Protocol):
    """A running turn. The body returns its reply, and the run stores that."""

    key: SessionKey
    number: int
    # What the caller passed as `context=`.
    context: Any
    # Bounds the threads of blocking work. They are not the host's.
    threads: anyio.CapacityLimiter

    @property
    def messages(self) -> Sequence[PromptMessage]:
        """The question, and the steps that any attempt has committed."""

    async def ask(self, model: Model | Fallback) -> Completion:
        """Send the history and `messages` to a model. Readers get the reply as it arrives."""

    async def commit(self, message: PromptMessage) -> None:
        """Store a step: a reply that calls tools, or a tool's result.

        The write goes ahead even if this call is cancelled.
        """
