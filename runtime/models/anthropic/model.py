"""A model on any server that speaks Anthropic's Messages."""

import os
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from runtime.errors import InvalidInputError
from runtime.models.anthropic import request
from runtime.models.anthropic.reader import MessagesReader
from runtime.models.http_model import HttpModel, ModelOptions
from runtime.models.keys import ApiKey
from runtime.models.route import Route
from runtime.values.model import LlmCall, Prompt, Sink

# The version that compatible servers were written for.
_VERSION = {"anthropic-version": "2023-06-01"}


class _MessagesOptions(ModelOptions):
    max_tokens: PositiveInt
    thinking: Annotated[int, Field(ge=1024)] | Literal["adaptive"] | None
    cache: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class AnthropicMessages(HttpModel):
    """A model on any server that speaks Anthropic's Messages. See docs/providers.md.

    Args:
        model: The model's name on that server.
        base_url: The server's address. The default is ANTHROPIC_BASE_URL, or else Anthropic's.
        api_key: Sent as `x-api-key`. It can be a function that returns the key. The default is
            ANTHROPIC_API_KEY, and "" sends none.
        max_tokens: The most tokens in a reply, thinking included.
        thinking: "adaptive", or a budget of tokens from 1,024 to below `max_tokens`.
        cache: Whether to mark the prompt for the provider's cache.
        temperature: A sampling option, like `top_p` and `stop`. None is not sent.
        extra_headers: Headers to add to each request. They replace the model's own.
        extra_body: Fields to add to each request. They replace the model's own; None removes one.
        max_retries: Further attempts after a failure that may pass.
        connect_timeout: Seconds for the TCP connection, and again for the TLS handshake.
        first_token_timeout: Seconds from the start of an attempt to its first token.
        progress_timeout: Seconds from one token to the next.
        rate_limit: Caps on the calls to this base URL, model and key.
    """

    _options = _MessagesOptions

    max_tokens: int = 4096
    thinking: int | Literal["adaptive"] | None = None
    cache: bool = True

    def render(self, prompt: Prompt) -> str:
        """Return the JSON body of the request for `prompt`."""
        return request.render(prompt, self._fields, self._author, cache=self.cache)

    def _find_route(self) -> Route:
        base_url = self.base_url
        if base_url is None:
            base_url = os.environ.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
        address, mark, query = base_url.strip().partition("?")
        address = address.rstrip("/")
        if not address.endswith(("/v1", "/v1/messages")) and "://" in address:
            address += "/v1"
        key = ApiKey.anthropic(self.api_key)
        route = Route.build(address + mark + query, "/messages", self.extra_headers or {}, key)
        # Added last, or it would be hidden in errors as a secret.
        return replace(route, headers={**_VERSION, **route.headers})

    def _fixed_fields(
        self, route: Route, stop: list[str] | None, extra_body: dict[str, Any]
    ) -> dict[str, Any]:
        if "system" in extra_body:
            raise InvalidInputError("extra_body cannot set system. Give it to the Agent.")
        thinking: dict[str, Any] | None = None
        if isinstance(self.thinking, int):
            if self.thinking >= self.max_tokens:
                raise InvalidInputError(
                    f"Thinking counts toward max_tokens. Raise max_tokens above {self.thinking}."
                )
            thinking = {"type": "enabled", "budget_tokens": self.thinking}
        elif self.thinking:
            thinking = {"type": self.thinking}
        fields = {
            "model": self.model,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "stop_sequences": stop,
            "thinking": thinking,
            "stream": True,
            **extra_body,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _reader(self, call: LlmCall, sink: Sink) -> MessagesReader:
        return MessagesReader(sink, self._route, self._author, call.text)
