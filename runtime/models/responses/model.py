"""A model on any server that speaks OpenAI's Responses."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from runtime.errors import InvalidInputError
from runtime.models.faults import StaleReasoningError
from runtime.models.openai.base import OpenAIModel, OpenAIOptions, openai_route
from runtime.models.responses import request
from runtime.models.responses.reader import ResponsesReader
from runtime.models.route import Route
from runtime.values.model import Completion, Connections, LlmCall, Prompt, Sink

_HISTORY_FIELDS = ("input", "previous_response_id", "conversation")


class _ResponsesOptions(OpenAIOptions):
    reasoning_summary: Literal["auto", "concise", "detailed"] | None


@dataclass(frozen=True, repr=False, kw_only=True)
class OpenAIResponses(OpenAIModel):
    """A model on any server that speaks OpenAI's Responses. See docs/providers.md.

    Each request has the whole prompt, and asks the server to store nothing.

    Args:
        model: The model's name on that server.
        base_url: The server's address. The default is OPENAI_BASE_URL, or else OpenAI's.
        api_key: A Bearer token, or a function that returns one. The default is OPENAI_API_KEY,
            and "" sends none.
        max_tokens: The most tokens in a reply, reasoning included.
        reasoning_effort: How much the model reasons, from "none" to "max". None is not sent.
        reasoning_summary: Asks for a readable summary of the reasoning, which is otherwise sealed.
        temperature: A sampling option, like `top_p`. None is not sent. This API has no `stop`.
        extra_headers: Headers to add to each request. They replace the model's own.
        extra_body: Fields to add to each request. They replace the model's own; None removes one.
        max_retries: Further attempts after a failure that may pass.
        connect_timeout: Seconds for the TCP connection, and again for the TLS handshake.
        first_token_timeout: Seconds from the start of an attempt to its first token.
        progress_timeout: Seconds from one token to the next.
        rate_limit: Caps on the calls to this base URL, model and key.
    """

    _options = _ResponsesOptions

    reasoning_summary: Literal["auto", "concise", "detailed"] | None = None

    def render(self, prompt: Prompt) -> str:
        """Return the JSON body of the request for `prompt`."""
        return request.render(prompt, self._fields, self._author)

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        """Make one attempt at `call`. If its earlier reasoning is refused, send it without that."""
        reader = self._reader(call, sink)
        try:
            return await self._exchange(call.text, connections, reader, sink.max_bytes)
        except StaleReasoningError:
            if reader.has_output or (text := request.without_reasoning(call.text)) is None:
                raise
        completion = await self._exchange(
            text, connections, self._reader(call, sink), sink.max_bytes
        )
        message = request.mark_earlier_reasoning_stale(completion.message, self._author)
        return replace(completion, message=message)

    def _find_route(self) -> Route:
        return openai_route(self.base_url, "/responses", self.api_key, self.extra_headers)

    def _fixed_fields(
        self, route: Route, stop: list[str] | None, extra_body: dict[str, Any]
    ) -> dict[str, Any]:
        if stop:
            raise InvalidInputError("The Responses API has no stop sequences. Leave stop out.")
        for name in _HISTORY_FIELDS:
            if name in extra_body:
                raise InvalidInputError(f"extra_body cannot set {name}: history is the session's.")
        asked = {"effort": self.reasoning_effort, "summary": self.reasoning_summary}
        reasoning = {name: value for name, value in asked.items() if value}
        # Older servers seal reasoning only on request, and refuse that for a model that has none.
        may_reason = reasoning and self.reasoning_effort != "none"
        fields = {
            "model": self.model,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "max_output_tokens": self.max_tokens,
            "reasoning": reasoning or None,
            "include": ["reasoning.encrypted_content"] if may_reason else None,
            "store": False,
            "stream": True,
            **extra_body,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _reader(self, call: LlmCall, sink: Sink) -> ResponsesReader:
        cap = self._fields.get("max_output_tokens")
        return ResponsesReader(sink, self._route, self._author, cap if type(cap) is int else None)
