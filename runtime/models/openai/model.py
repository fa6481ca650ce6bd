"""A model on any server that speaks OpenAI's Chat Completions."""

from dataclasses import dataclass
from typing import Any

from runtime.models.http_model import HttpModel, ModelOptions
from runtime.models.openai import request
from runtime.models.openai.reader import ChatReader
from runtime.models.route import Route
from runtime.values.model import LlmCall, Prompt, Sink


class _ChatOptions(ModelOptions):
    seed: int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class OpenAIChat(HttpModel):
    """A model's name, address, key and options. docs/providers.md describes each.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY.
    """

    _options = _ChatOptions

    seed: int | None = None

    def render(self, prompt: Prompt) -> str:
        return request.render(prompt, self._fields, self._author, self._route.host)

    def _find_route(self) -> Route:
        base_url, key = self._address("OPENAI", "https://api.openai.com/v1")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return Route.build(base_url, "/chat/completions", {**headers, **(self.extra_headers or {})})

    def _fixed_fields(
        self, route: Route, stop: list[str] | None, extra_body: dict[str, Any]
    ) -> dict[str, Any]:
        options = {
            "model": self.model,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "stop": stop,
            "seed": self.seed,
        }
        return request.fixed_fields(route.host, self.max_tokens, options, extra_body)

    def _reader(self, call: LlmCall, sink: Sink) -> ChatReader:
        return ChatReader(sink, self._route, self._author)
