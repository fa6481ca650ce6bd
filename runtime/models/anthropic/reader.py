"""Read a Messages answer, streamed or whole, with no I/O."""

from dataclasses import dataclass, field, replace
from typing import Any

from runtime.errors import ErrorKind, ModelError
from runtime.models.anthropic.request import Block, Prefix
from runtime.models.exchange import ReportedError
from runtime.models.reply import BaseReader, MalformedError, to_text, token_count, typed_field
from runtime.models.route import Route
from runtime.models.wire import parse
from runtime.validation import mend_surrogates, utf8_size
from runtime.values.messages import Usage
from runtime.values.model import Completion, Sink

_FINISHES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_FAILED_STOPS = {
    "refusal": ErrorKind.CONTENT_FILTER,
    "schema_enforcement_failed": ErrorKind.INCOMPLETE,
}
_COUNTS = (
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "output_tokens",
)
# Each block counts for this many bytes more, so that a stream of empty blocks is bounded too.
_BLOCK_BYTES = 16


@dataclass(slots=True)
class _Block:
    type: str
    position: int
    pieces: list[str] = field(default_factory=list)
    signature: str = ""  # The signature of a thought, or all of a redacted one.

    def layout(self) -> Block | None:
        """Return what is kept to send the block again, or None if that cannot be done."""
        text, signature = mend_surrogates("".join(self.pieces)), mend_surrogates(self.signature)
        if self.type == "text":
            return {"type": "text", "length": len(text)}
        if self.type == "thinking" and signature:
            return {"type": "thinking", "thinking": text, "signature": signature}
        if self.type == "redacted_thinking" and signature:
            return {"type": "redacted_thinking", "data": signature}
        return {"type": "tool_use"} if self.type == "tool_use" else None


class MessagesReader(BaseReader):
    """Reads one response. `request` is the JSON that was sent, to which thinking is bound."""

    def __init__(self, sink: Sink, route: Route, author: str, request: str) -> None:
        super().__init__(sink, route, author)
        self._request = request
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._counts = dict.fromkeys(_COUNTS, 0)

    def event(self, name: str, data: str) -> bool:
        event = parse(data)
        if name == "error":
            raise ReportedError(event)
        if type(event) is not dict:
            if name == "ping" or data.strip() in ("", "[DONE]"):
                return self._is_sign_of_life()
            raise ReportedError(f"a malformed chunk: {data}")
        kind = event.get("type", name)
        if kind == "error" or event.get("error"):
            raise ReportedError(event)
        if kind == "content_block_delta" and self._take_plain_text(event):
            return True
        before = self._reply.budget.used, self.is_whole
        try:
            self._take(kind, event)
        except MalformedError:
            raise self._failure("sent an event that is not Anthropic Messages") from None
        return (self._reply.budget.used, self.is_whole) != before or self._is_sign_of_life()

    def document(self, body: Any) -> None:
        if not isinstance(body, dict) or not isinstance(body.get("content"), list):
            raise ReportedError(body)
        try:
            self._take_message(body)
        except MalformedError:
            raise self._failure("sent an answer that is not Anthropic Messages") from None
        self.is_whole = self.is_over = True

    def completion(self) -> Completion:
        message, _ = self._conclude()
        if any(block.signature for block in self._blocks):
            layout = [block.layout() for block in self._blocks]
            if all(layout):
                seal = Prefix(parse(self._request)).seal(message)
                opaque = {"author": self._author, "seal": seal, "blocks": layout}
                message = replace(message, opaque=opaque)
        fresh, written, cached, output = self._counts.values()
        usage = Usage(fresh + written + cached, output, cached)
        return Completion(message, self._finish_reason, usage)

    def _take_plain_text(self, event: dict[str, Any]) -> bool:
        """Nearly every event is one more piece of a text block. Return whether this one was."""
        try:
            index, piece = event["index"], event["delta"]["text"]
            block = self._by_index[index]
        except (KeyError, TypeError):
            return False
        is_text = type(index) is int and type(piece) is str and block.type == "text"
        if not (is_text and piece and self._reply.tags.is_past):
            return False
        self._reply.text.add(piece)
        block.pieces.append(piece)
        return True

    def _take(self, kind: Any, event: dict[str, Any]) -> None:
        if kind == "content_block_delta":
            if (block := self._by_index.get(typed_field(event, "index", int))) is None:
                raise MalformedError
            self._extend(block, typed_field(event, "delta", dict))
        elif kind == "content_block_start":
            self._start(typed_field(event, "index", int), typed_field(event, "content_block", dict))
        elif kind == "content_block_stop":
            self._end_block()
        elif kind == "message_start":
            self._take_message(typed_field(event, "message", dict))
        elif kind == "message_delta":
            self._take_usage(event.get("usage"))
            self._take_stop(typed_field(typed_field(event, "delta", dict), "stop_reason", str))
        elif kind == "message_stop":
            self.is_whole = self.is_over = True

    def _take_message(self, message: dict[str, Any]) -> None:
        self._take_usage(message.get("usage"))
        for index, fields in enumerate(typed_field(message, "content", list)):
            self._start(index, fields)
        self._take_stop(typed_field(message, "stop_reason", str))

    def _start(self, index: int, fields: Any) -> None:
        block = _Block(typed_field(fields, "type", str)[:32], len(self._blocks))
        self._reply.budget.spend(_BLOCK_BYTES)
        self._end_block()
        self._is_thinking = block.type in ("thinking", "redacted_thinking")
        self._blocks.append(block)
        self._by_index[index] = block
        if block.type == "tool_use":
            if not (name := typed_field(fields, "name", str)):
                raise MalformedError
            arguments = to_text(fields["input"]) if fields.get("input") else ""
            self._calls.add(block.position, typed_field(fields, "id", str), name, arguments)
        self._extend(block, fields)

    def _end_block(self) -> None:
        self._is_thinking = False
        if text := self._reply.add_content(None):
            self._blocks[-1].pieces.append(text)

    def _extend(self, block: _Block, fields: dict[str, Any]) -> None:
        """Add content from a block's start or from a delta. Both use the same field names."""
        if block.type == "text":
            if piece := self._reply.add_content(typed_field(fields, "text", str)):
                block.pieces.append(piece)
            return
        if block.type == "thinking":
            if piece := typed_field(fields, "thinking", str):
                self._reply.reasoning.add(piece)
                block.pieces.append(piece)
            signature = typed_field(fields, "signature", str)
        elif block.type == "redacted_thinking":
            signature = typed_field(fields, "data", str)
        elif block.type == "tool_use":
            self._calls.add(block.position, "", "", typed_field(fields, "partial_json", str))
            return
        else:
            return  # Such as a tool that the provider runs itself.
        if signature:
            self._reply.budget.spend(utf8_size(signature))
            block.signature = signature

    def _take_stop(self, reason: str) -> None:
        if not reason:
            return
        if not reason.isprintable():
            raise MalformedError
        message = f"{self._route.base_url} stopped the reply with stop reason {reason}."
        if kind := _FAILED_STOPS.get(reason):
            raise ModelError(message, kind=kind)
        has_text = any(block.type == "text" and block.pieces for block in self._blocks)
        if reason == "model_context_window_exceeded" and not has_text:
            advice = "Give the agent a TokenBudget that fits."
            raise ModelError(f"{message} {advice}", kind=ErrorKind.CONTEXT_LENGTH)
        self._finish_reason = _FINISHES.get(reason, reason[:64])
        self.is_whole = True

    def _take_usage(self, usage: Any) -> None:
        for name in _COUNTS:
            self._counts[name] = token_count(usage, name) or self._counts[name]
