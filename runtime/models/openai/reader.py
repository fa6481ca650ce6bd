"""Read a Chat Completions answer, streamed or whole, with no I/O."""

from dataclasses import replace
from typing import Any

from runtime.errors import ErrorKind, ModelError
from runtime.models.exchange import ReportedError
from runtime.models.openai.details import ReasoningDetails
from runtime.models.openai.dialects import Dialect
from runtime.models.reply import (
    BaseReader,
    MalformedError,
    ToolCallBuffer,
    keep,
    to_text,
    token_count,
)
from runtime.models.route import Route
from runtime.models.wire import parse
from runtime.values.messages import NO_USAGE, Usage
from runtime.values.model import Completion, Sink

_FAILED_FINISHES = {
    "content_filter": ErrorKind.CONTENT_FILTER,
    "sensitive": ErrorKind.CONTENT_FILTER,
    "model_context_window_exceeded": ErrorKind.CONTEXT_LENGTH,
    "network_error": ErrorKind.UNAVAILABLE,
    "insufficient_system_resource": ErrorKind.UNAVAILABLE,
    "aborted": ErrorKind.UNAVAILABLE,
    "abort": ErrorKind.UNAVAILABLE,
    "error": ErrorKind.UNAVAILABLE,
}


class ChatReader(BaseReader):
    def __init__(self, sink: Sink, route: Route, author: str, dialect: Dialect) -> None:
        super().__init__(sink, route, author)
        self._usage = NO_USAGE
        self._dialect = dialect
        self._details = ReasoningDetails(self._reply.budget)
        # Where the reasoning came, and so where it goes back. Thoughts in tags never go back.
        self._reasoning_field = ""
        self._extra_content: Any = None

    def event(self, name: str, data: str) -> bool:
        if name == "error":
            raise ReportedError(parse(data))
        chunk = parse(data)
        if type(chunk) is dict:
            try:
                # Nearly every event is one piece of text, and nothing else that we read.
                (choice,) = chunk["choices"]
                piece = choice["delta"]["content"]
                is_plain = (
                    len(choice["delta"]) == 1
                    and not (choice.get("finish_reason") or choice.get("index"))
                    and not ("error" in chunk or "error" in choice or chunk.get("usage"))
                )
            except (KeyError, TypeError, ValueError):
                is_plain = False
            if is_plain and piece and type(piece) is str and self._reply.tags.is_past:
                self._reply.text.add(piece)
                return True
            return self._take(chunk, "delta")
        if data.strip() == "[DONE]":
            self.is_whole = self.is_over = True
        elif name == "message" and chunk is not None and data.strip():
            raise ReportedError(chunk if isinstance(chunk, list) else f"a malformed chunk: {data}")
        return False

    def document(self, body: Any) -> None:
        if not isinstance(body, dict) or not body.get("choices"):
            raise ReportedError(body)
        self._take(body, "message")
        self.is_whole = self.is_over = True

    def completion(self) -> Completion:
        message, extras = self._conclude()
        is_wanted = message.tool_calls or self._dialect.replays_all_reasoning
        replay = {
            "reasoning_field": is_wanted and message.reasoning and self._reasoning_field,
            "reasoning_details": self._details.finish(),
            "extra_content": self._extra_content,
            "calls": extras,
        }
        replay = {name: value for name, value in replay.items() if value}
        if replay:
            message = replace(message, opaque={"author": self._author, **replay})
        return Completion(message, self._finish_reason, self._usage)

    def _take(self, chunk: dict[str, Any], part: str) -> bool:
        choices = chunk.get("choices")
        if chunk.get("error") or (choices is None and _is_flat_error(chunk)):
            raise ReportedError(chunk)
        if usage := chunk.get("usage"):
            self._take_usage(usage)
        if not choices:
            return False
        budget = self._reply.budget
        before = budget.used
        has_finished = False
        try:
            if type(choices) is not list:
                raise MalformedError
            for choice in choices:
                if type(choice) is not dict:
                    raise MalformedError
                if choice.get("index") and (choice is not choices[0] or part == "delta"):
                    continue  # Another sample, asked for with `n`.
                if choice.get("error"):
                    raise ReportedError(choice)
                if delta := choice.get(part):
                    self._take_delta(delta, is_whole=part == "message")
                elif not before and (message := choice.get("message")):
                    self._take_delta(message, is_whole=True)
                if reason := choice.get("finish_reason"):
                    has_finished = not self.is_whole
                    self._take_finish(reason)
        except MalformedError:
            raise self._failure("sent a chunk that is not Chat Completions") from None
        return has_finished or budget.used > before

    def _take_delta(self, delta: Any, *, is_whole: bool) -> None:
        if type(delta) is not dict:
            raise MalformedError
        content = delta.get("content")
        details = delta.get("reasoning_details")
        detailed = self._details.add(details, is_whole=is_whole) if details else ""
        for name in ("reasoning_content", "reasoning"):
            # Some servers send the same words under several names.
            if (reasoning := delta.get(name)) and isinstance(reasoning, str):
                self._reasoning_field = name
                self._reply.reasoning.add(reasoning)
                break
        else:
            if detailed:
                self._reply.reasoning.add(detailed)
        for piece, is_thought in _pieces(content or delta.get("refusal")):
            if is_thought:
                self._reasoning_field = "content"
                self._reply.reasoning.add(piece)
            else:
                self._reply.add_content(piece)
        if fragments := delta.get("tool_calls"):
            if not isinstance(fragments, list):
                raise MalformedError
            for position, fragment in enumerate(fragments):
                _add_call(self._calls, fragment, position if is_whole else None)
        if (extra := delta.get("extra_content")) and extra != self._extra_content:
            self._extra_content = keep(extra, self._reply.budget)

    def _take_finish(self, reason: Any) -> None:
        if not isinstance(reason, str) or not reason.isprintable():
            raise MalformedError
        if kind := _FAILED_FINISHES.get(reason):
            message = f"{self._route.base_url} stopped the reply with finish reason {reason}."
            raise ModelError(message, kind=kind)
        self._finish_reason = reason[:64]
        self.is_whole = True

    def _take_usage(self, usage: Any) -> None:
        cached = isinstance(usage, dict) and usage.get("prompt_tokens_details")
        asked = token_count(usage, "prompt_tokens") or self._usage.input_tokens
        # Gemini and others count hidden thinking only in the total, but charge for it as output.
        rest = token_count(usage, "total_tokens") - asked if asked else 0
        self._usage = Usage(
            asked,
            max(token_count(usage, "completion_tokens"), rest) or self._usage.output_tokens,
            token_count(cached, "cached_tokens")
            or token_count(usage, "prompt_cache_hit_tokens")
            or self._usage.cached_tokens,
        )


def _add_call(calls: ToolCallBuffer, fragment: Any, position: int | None) -> None:
    """`position` is given for a call that came whole, and overrides its index."""
    if not isinstance(fragment, dict):
        raise MalformedError
    function = fragment.get("function") or {}
    if not isinstance(function, dict):
        raise MalformedError
    index = fragment.get("index") if position is None else position
    id_, name = fragment.get("id") or "", function.get("name") or ""
    id_ = str(id_) if isinstance(id_, int) else id_
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else to_text(arguments)
    if not (isinstance(id_, str) and isinstance(name, str) and isinstance(index, int | None)):
        raise MalformedError
    calls.add(index, id_, name, arguments, fragment.get("extra_content"))


def _pieces(content: Any, *, is_thought: bool = False) -> list[tuple[str, bool]]:
    """Content is a string, or a list of parts, of which Mistral's may be thoughts."""
    if not content:
        return []
    if isinstance(content, str):
        return [(content, is_thought)]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise MalformedError
    pieces = []
    for part in content:
        if part.get("type") == "thinking" and not is_thought:
            pieces += _pieces(part.get("thinking"), is_thought=True)
        elif (text := part.get("text")) and isinstance(text, str):
            pieces.append((text, is_thought))
    return pieces


def _is_flat_error(chunk: dict[str, Any]) -> bool:
    return "error" in (chunk.get("object"), chunk.get("type")) or bool(
        chunk.get("code") and (chunk.get("message") or chunk.get("msg"))
    )
