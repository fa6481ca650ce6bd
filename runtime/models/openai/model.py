"""A model on any server that speaks OpenAI's Chat Completions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runtime.models.openai import request
from runtime.models.openai.base import OpenAIModel, OpenAIOptions, openai_route
from runtime.models.openai.dialects import Dialect, dialect_of
from runtime.models.openai.reader import ChatReader
from runtime.models.route import Route
from runtime.values.model import LlmCall, Prompt, Sink


class _ChatOptions(OpenAIOptions):
    seed: int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class OpenAIChat(OpenAIModel):
    """A model on any server that speaks OpenAI's Chat Completions. See docs/providers.md.

    Args:
        model: The model's name on that server.
        base_url: The server's address. The default is OPENAI_BASE_URL, or else OpenAI's.
        api_key: A Bearer token, or a function that returns one. The default is OPENAI_API_KEY,
            and "" sends none.
        max_tokens: The most tokens in a reply.
        reasoning_effort: How much the model reasons, from "none" to "max". None is not sent.
        seed: Asks the server to sample repeatably.
        temperature: A sampling option, like `top_p` and `stop`. None is not sent.
        extra_headers: Headers to add to each request. They replace the model's own.
        extra_body: Fields to add to each request. They replace the model's own; None removes one.
        max_retries: Further attempts after a failure that may pass.
        connect_timeout: Seconds for the TCP connection, and again for the TLS handshake.
        first_token_timeout: Seconds from the start of an attempt to its first token.
        progress_timeout: Seconds from one token to the next.
        rate_limit: Caps on the calls to this base URL, model and key.
    """

    _options = _ChatOptions

    seed: int | None = None

    def render(self, prompt: Prompt) -> str:
        """Return the JSON body of the request for `prompt`."""
        return request.render(prompt, self._fields, self._author, self._dialect)

    @cached_property
    def _dialect(self) -> Dialect:
        return dialect_of(self._route.host, self.model)

    def _find_route(self) -> Route:
        return openai_route(self.base_url, "/chat/completions", self.api_key, self.extra_headers)

    def _fixed_fields(
        self, route: Route, stop: list[str] | None, extra_body: dict[str, Any]
    ) -> dict[str, Any]:
        dialect = dialect_of(route.host, self.model)
        options = {
            "model": self.model,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "stop": stop,
            dialect.seed_field: self.seed,
            "reasoning_effort": self.reasoning_effort,
        }
        return request.fixed_fields(dialect, self.max_tokens, options, extra_body)

    def _reader(self, call: LlmCall, sink: Sink) -> ChatReader:
        return ChatReader(sink, self._route, self._author, self._dialect)
