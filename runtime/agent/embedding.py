"""Embed texts as a model call, so that the same slots, rate limits and retries apply."""

from collections.abc import Sequence

from runtime.agent.caller import ModelCaller
from runtime.values.embeddings import Embeddings, Vectors
from runtime.values.messages import NO_USAGE, PromptMessage, Role
from runtime.values.model import Completion, Connections, LlmCall, Prompt, Sink

_DONE = PromptMessage(Role.ASSISTANT, "embedded")


class _EmbeddingCall:
    """Acts as both the model and the sink of one call.

    Nothing is streamed, and the answer is left in `vectors`.
    """

    max_retries = 1
    max_tokens = None
    max_bytes = received = 0
    shown = False

    def __init__(self, embeddings: Embeddings, texts: Sequence[str]) -> None:
        self.endpoint = embeddings.endpoint
        self.rate_limit = embeddings.rate_limit
        self.vectors: list[bytes] = []
        self._embeddings = embeddings
        self._texts = texts

    def render(self, prompt: Prompt) -> str:
        return prompt.messages[0].text

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        self.vectors = await self._embeddings.embed(self._texts, connections)
        usage = self.vectors.usage if isinstance(self.vectors, Vectors) else NO_USAGE
        return Completion(_DONE, "stop", usage)

    def call_started(self) -> None: ...

    def text(self, piece: str) -> None: ...

    def reasoning(self, piece: str) -> None: ...


async def embed(caller: ModelCaller, embeddings: Embeddings, texts: Sequence[str]) -> list[bytes]:
    """Return one vector for each text, in order, or raise `ModelError`."""
    call = _EmbeddingCall(embeddings, texts)
    await caller.ask(call, Prompt((PromptMessage(Role.USER, "\n".join(texts)),)), call)
    return call.vectors
