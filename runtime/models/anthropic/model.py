"""A model on any server that speaks Anthropic's Messages."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from runtime.errors import InvalidInputError
from runtime.models.anthropic import request
from runtime.models.anthropic.reader import MessagesReader
from runtime.models.http_model import HttpModel, ModelOptions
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
    """A model's name, address, key and options. docs/providers.md describes each.

    `base_url` and `api_key` default to ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY.
    """

    _options = _MessagesOptions

    max_tokens: int = 4096
    thinking: int | Literal["adaptive"] | None = None
    cache: bool = True

    def render(self, prompt: Prompt) -> str:
        return request.render(prompt, self._fields, self._author, cache=self.cache)

    def _find_route(self) -> Route:
        base_url, key = self._address("ANTHROPIC", "https://api.anthropic.com")
        headers = {"x-api-key": key} if key else {}
        address, mark, query = base_url.strip().partition("?")
        address = address.rstrip("/")
        if not address.endswith(("/v1", "/v1/messages")) and "://" in address:
            address += "/v1"
        headers.update(self.extra_headers or {})
        route = Route.build(address + mark + query, "/messages", headers)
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
