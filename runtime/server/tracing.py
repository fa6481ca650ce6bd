"""OpenTelemetry spans, after the GenAI semantic conventions."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider, get_tracer

from runtime import InvalidInputError, Reply, TurnStatus
from runtime.server.metrics import error_type
from runtime.server.observing import Observation, Operation, Outcome

# Only these options are recorded. Stop sequences are left out, since they are the caller's text.
_SAMPLING = ("temperature", "top_p", "max_tokens", "seed")


class Tracing:
    """An observer that makes a span of each turn, as a child of the request's span.

    `provider_name` is the model's vendor, such as "openai". Messages are recorded only with
    `capture_text`. With no `tracer_provider`, the global one is used.
    """

    def __init__(
        self,
        *,
        provider_name: str | None = None,
        capture_text: bool = False,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        if not isinstance(capture_text, bool):  # The text "false" would turn it on.
            raise InvalidInputError("capture_text must be True or False.")
        self._provider_name = provider_name
        self._capture_text = capture_text
        self._tracer = get_tracer("runtime.server", tracer_provider=tracer_provider)

    @contextmanager
    def __call__(self, operation: Operation) -> Iterator[Observation]:
        if operation.conversation is None:
            verb, kind = "chat", SpanKind.CLIENT
            name = f"chat {operation.model}" if operation.model else verb
        else:
            verb, kind = "invoke_agent", SpanKind.INTERNAL
            name = verb
        attributes = {
            "gen_ai.operation.name": verb,
            "gen_ai.provider.name": self._provider_name,
            "gen_ai.request.model": operation.model,
            "gen_ai.conversation.id": operation.conversation,
            **{f"gen_ai.request.{each}": operation.sampling.get(each) for each in _SAMPLING},
            "session_runtime.tenant": operation.identity.tenant,
            "session_runtime.route": operation.route,
        }
        known = {key: value for key, value in attributes.items() if value is not None}
        span = self._tracer.start_span(name, kind=kind, attributes=known)
        try:
            capture = self._capture_text and span.is_recording()
            if capture:
                span.set_attribute("gen_ai.input.messages", _to_json(*operation.messages))
            yield _Recording(span, capture)
        finally:
            span.end()


class _Recording:
    def __init__(self, span: Span, capture: bool) -> None:
        self._span = span
        self._capture = capture

    def first_text(self) -> None:
        self._span.add_event("session_runtime.first_text")

    def end(self, outcome: Outcome) -> None:
        span = self._span
        span.set_attribute("session_runtime.status", str(outcome.status or "refused"))
        if outcome.turn is not None:
            span.set_attribute("session_runtime.turn", outcome.turn)
        if outcome.repeat:
            span.set_attribute("session_runtime.repeat", True)
        if outcome.reply is not None:
            self._record(outcome.reply, outcome.repeat)
        elif outcome.error is not None and outcome.status is not TurnStatus.CANCELLED:
            # No `record_exception`: a provider's message may quote the prompt.
            span.set_attribute("error.type", error_type(outcome.error))
            span.set_status(StatusCode.ERROR)

    def _record(self, reply: Reply, repeat: bool) -> None:
        span, usage = self._span, reply.usage
        span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
        if not repeat:
            span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        if self._capture:
            said = {"role": "assistant", "content": reply.text}
            text = _to_json(said, finish_reason=reply.finish_reason)
            span.set_attribute("gen_ai.output.messages", text)


def _to_json(*messages: Mapping[str, Any], **more: str) -> str:
    return json.dumps(
        [
            {"role": each["role"], "parts": [{"type": "text", "content": each["content"]}], **more}
            for each in messages
        ]
    )
