"""OpenTelemetry spans, after the GenAI semantic conventions."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, TracerProvider, get_tracer

from runtime import (
    Call,
    CallObservation,
    CallOutcome,
    InvalidInputError,
    Observation,
    Operation,
    Outcome,
    Reply,
    TurnStatus,
    Usage,
)
from runtime.server.metrics import error_type

# Only these options are recorded. Stop sequences are left out, since they are the caller's text.
_SAMPLING = ("temperature", "top_p", "max_tokens", "seed")


class Tracing:
    """An observer that makes a span of each turn, model call and tool call.

    A turn's span is a child of the one that was current where the turn was sent.
    `provider_name` is the model's vendor, such as "openai". Messages, and tools' arguments and
    results, are recorded only with `capture_text`. With no `tracer_provider`, the global one is
    used.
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
        with self._span(name, kind, attributes) as span:
            capture = self._capture_text and span.is_recording()
            if capture:
                span.set_attribute("gen_ai.input.messages", _to_json(*operation.messages))
            yield _Recording(span, capture)

    @contextmanager
    def observe_call(self, call: Call) -> Iterator[CallObservation]:
        """Make the span of a model call or a tool call."""
        if call.purpose == "complete":
            # The operation's own span is a `chat` span, and a second would count its tokens again.
            yield _CallRecording(INVALID_SPAN, False)
            return
        attributes: dict[str, Any]
        if call.kind == "tool":
            verb, kind = "execute_tool", SpanKind.INTERNAL
            attributes = {
                "gen_ai.tool.name": call.name,
                "gen_ai.tool.call.id": call.id,
                "gen_ai.tool.call.arguments": call.arguments if self._capture_text else None,
            }
        else:
            verb, kind = "embeddings" if call.purpose == "embedding" else "chat", SpanKind.CLIENT
            attributes = {
                "gen_ai.provider.name": self._provider_name,
                "gen_ai.request.model": call.name,
                "session_runtime.purpose": call.purpose,
            }
        attributes |= {"gen_ai.operation.name": verb, "session_runtime.tenant": call.tenant}
        with self._span(f"{verb} {call.name}", kind, attributes) as span:
            yield _CallRecording(span, self._capture_text)

    def _span(
        self, name: str, kind: SpanKind, attributes: Mapping[str, Any]
    ) -> AbstractContextManager[Span]:
        known = {key: value for key, value in attributes.items() if value is not None}
        return self._tracer.start_as_current_span(name, kind=kind, attributes=known)


class _CallRecording:
    def __init__(self, span: Span, capture: bool) -> None:
        self._span = span
        self._capture = capture

    def end(self, outcome: CallOutcome) -> None:
        span = self._span
        span.set_attribute("session_runtime.status", outcome.status)
        if outcome.finish_reason is not None:
            span.set_attribute("gen_ai.response.finish_reasons", [outcome.finish_reason])
        if outcome.usage.input_tokens or outcome.usage.output_tokens:
            _record_usage(span, outcome.usage)
        if self._capture and outcome.result is not None:
            span.set_attribute("gen_ai.tool.call.result", outcome.result)
        if outcome.status == "failed":
            span.set_attribute(
                "error.type", error_type(outcome.error) if outcome.error else "tool_error"
            )
            span.set_status(StatusCode.ERROR)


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
        span = self._span
        span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
        if not repeat:
            _record_usage(span, reply.usage)
        if self._capture:
            said = {"role": "assistant", "content": reply.text}
            text = _to_json(said, finish_reason=reply.finish_reason)
            span.set_attribute("gen_ai.output.messages", text)


def _record_usage(span: Span, usage: Usage) -> None:
    span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
    span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)


def _to_json(*messages: Mapping[str, Any], **more: str) -> str:
    return json.dumps(
        [
            {"role": each["role"], "parts": [{"type": "text", "content": each["content"]}], **more}
            for each in messages
        ]
    )
