"""Read a Responses answer, streamed or whole, with no I/O.

Text and reasoning are passed on from their deltas. All else is taken from whole items, since
servers differ in which events they send before an item is done, and in which ids and indexes those
have. So a delta belongs to the next item of its type to be done.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from runtime.errors import ErrorKind, ModelError
from runtime.models.exchange import ReportedError
from runtime.models.reply import (
    BaseReader,
    ByteBudget,
    MalformedError,
    keep,
    to_text,
    token_count,
    typed_field,
)
from runtime.models.responses.request import SEPARATOR, Item
from runtime.models.route import Route
from runtime.models.wire import parse
from runtime.validation import mend_surrogates
from runtime.values.messages import NO_USAGE, Usage
from runtime.values.model import Completion, Sink

_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
# Each item counts for this many bytes more, so that a stream of empty items is bounded too.
_ITEM_BYTES = 16


class ResponsesReader(BaseReader):
    """Reads one response. `cap` is the request's `max_output_tokens`."""

    def __init__(self, sink: Sink, route: Route, author: str, cap: int | None) -> None:
        super().__init__(sink, route, author)
        self._cap = cap
        self._usage = NO_USAGE
        self._layout: list[Item] = []
        self._done: Counter[str] = Counter()
        # Deltas of arguments, and tags, are not kept. But they are progress, so they need a bound.
        self._unkept_budget = ByteBudget(sink.max_bytes)
        # The open message as it was sent, and its text without any thoughts in tags.
        self._open_content: list[str] = []
        self._open_text: list[str] = []
        self._has_content = self._has_text = self._has_reasoning = False
        self._has_streamed_reasoning = self._reasoning_needs_gap = False

    @property
    def has_output(self) -> bool:
        """Whether the sink was given anything."""
        return self._has_content or self._has_reasoning

    def event(self, name: str, data: str) -> bool:
        event = parse(data)
        if name == "error":
            raise ReportedError(event)
        if type(event) is not dict:
            if name != "message" or data.strip() in ("", "[DONE]"):
                return self._is_sign_of_life()
            raise ReportedError(f"a malformed chunk: {data}")
        kind = event.get("type", name)
        if kind == "error" or event.get("error"):
            raise ReportedError(event)
        if kind in _TEXT_DELTAS and self._open_text and self._reply.tags.is_past:
            # Nearly every event is one more piece of the open message.
            piece = event.get("delta")
            if piece and type(piece) is str:
                self._open_content.append(piece)
                self._reply.text.add(piece)
                self._open_text.append(piece)
                return True
        # The start of silent reasoning is no progress, or it would end the longer first wait.
        is_alive, before = self._is_sign_of_life(), self._bytes_taken()
        try:
            self._take(kind, event)
        except MalformedError:
            raise self._failure("sent an event that is not OpenAI Responses") from None
        return is_alive or self._bytes_taken() > before

    def document(self, body: Any) -> None:
        if not isinstance(body, dict) or not isinstance(body.get("output"), list):
            raise ReportedError(body)
        try:
            self._take_response(body, typed_field(body, "status", str) or "completed")
        except MalformedError:
            raise self._failure("sent an answer that is not OpenAI Responses") from None

    def completion(self) -> Completion:
        message, _ = self._conclude()
        layout = [*_replayable(self._layout, len(message.tool_calls))]
        if any(entry["type"] == "reasoning" or "phase" in entry for entry in layout):
            message = replace(message, opaque={"author": self._author, "items": layout})
        return Completion(message, self._finish_reason, self._usage)

    def _bytes_taken(self) -> int:
        return self._reply.budget.used + self._unkept_budget.used

    def _take(self, kind: Any, event: dict[str, Any]) -> None:
        if kind in _TEXT_DELTAS:
            self._add_content(typed_field(event, "delta", str))
        elif kind in _REASONING_DELTAS:
            self._add_reasoning(typed_field(event, "delta", str))
        elif kind == "response.function_call_arguments.delta":
            self._unkept_budget.spend(len(typed_field(event, "delta", str)))
        elif kind == "response.reasoning_summary_part.added":
            self._reasoning_needs_gap = True
        elif kind == "response.output_item.added":
            self._is_thinking = typed_field(event, "item", dict).get("type") == "reasoning"
        elif kind == "response.output_item.done":
            self._take_item(typed_field(event, "item", dict))
        elif kind in _ENDINGS:
            status = kind.removeprefix("response.")
            self._take_response(typed_field(event, "response", dict), status)

    def _add_content(self, piece: str) -> None:
        if not piece:
            return
        self._has_content = True
        self._open_content.append(piece)
        if text := self._reply.without_thoughts(piece):
            self._add_text(text)
        else:
            self._unkept_budget.spend(len(piece))

    def _add_text(self, piece: str) -> None:
        if not piece:
            return
        if self._has_text and not self._open_text:
            self._reply.text.add(SEPARATOR)
        self._has_text = True
        self._reply.text.add(piece)
        self._open_text.append(piece)

    def _add_reasoning(self, piece: str) -> None:
        if not piece:
            return
        if self._has_reasoning and self._reasoning_needs_gap:
            self._reply.reasoning.add(SEPARATOR)
        self._has_reasoning = self._has_streamed_reasoning = True
        self._reasoning_needs_gap = False
        self._reply.reasoning.add(piece)

    def _take_item(self, item: Item) -> None:
        kind = typed_field(item, "type", str)[:64]
        self._reply.budget.spend(_ITEM_BYTES)
        self._done[kind] += 1
        self._is_thinking = False
        if kind == "reasoning":
            if not self._has_streamed_reasoning:
                self._add_reasoning(SEPARATOR.join(_texts(item, "summary", "content")))
            self._has_streamed_reasoning, self._reasoning_needs_gap = False, True
            # Servers refuse `status` and nulls in what is sent back.
            entry = {k: v for k, v in item.items() if v is not None and k != "status"}
            self._layout.append(keep({"summary": [], **entry}, self._reply.budget))
            return
        entry = {name: value for name in ("id", "phase") if (value := typed_field(item, name, str))}
        entry = {"type": kind, **keep(entry, self._reply.budget)}
        if kind == "message":
            streamed, whole = "".join(self._open_content), "".join(_texts(item, "content"))
            if whole.startswith(streamed):
                self._add_content(whole[len(streamed) :])
            self._add_text(self._reply.without_thoughts(None))
            self._open_content = []
            text, self._open_text = mend_surrogates("".join(self._open_text)), []
            entry |= {"length": len(text)} if text else {"type": "empty"}
            if text.isspace():
                entry["is_blank"] = True
        elif kind == "function_call":
            if not (name := typed_field(item, "name", str)):
                raise MalformedError
            arguments = item.get("arguments") or ""
            arguments = arguments if isinstance(arguments, str) else to_text(arguments)
            self._calls.add(len(self._layout), typed_field(item, "call_id", str), name, arguments)
        self._layout.append(entry)

    def _take_response(self, response: dict[str, Any], status: str) -> None:
        if response.get("error") or status == "failed":
            raise ReportedError(response.get("error") or "the response failed")
        if status not in ("completed", "incomplete"):
            raise self._failure("answered before the reply was finished")
        reason = typed_field(typed_field(response, "incomplete_details", dict), "reason", str)
        if not reason.isprintable():
            raise MalformedError
        if reason == "content_filter":
            message = f"{self._route.base_url} stopped the reply with reason {reason}."
            raise ModelError(message, kind=ErrorKind.CONTENT_FILTER)
        seen: Counter[str] = Counter()
        for item in typed_field(response, "output", list):
            kind = typed_field(item, "type", str)[:64]
            seen[kind] += 1
            if seen[kind] > self._done[kind]:
                self._take_item(item)
        usage = typed_field(response, "usage", dict)
        self._usage = Usage(
            token_count(usage, "input_tokens"),
            token_count(usage, "output_tokens"),  # It includes the reasoning.
            token_count(usage.get("input_tokens_details"), "cached_tokens"),
        )
        if status == "incomplete":
            # Whatever the reason, the reply was cut short.
            self._finish_reason = "length"
        elif self._cap and self._usage.output_tokens >= self._cap:
            self._finish_reason = "length"  # llama.cpp calls such a reply completed.
        else:
            self._finish_reason = "tool_calls" if self._calls else "stop"
        self.is_whole = self.is_over = True


def _texts(item: Item, *names: str) -> list[str]:
    parts = (part for name in names for part in typed_field(item, name, list))
    texts = (typed_field(part, "text", str) or typed_field(part, "refusal", str) for part in parts)
    return [*filter(None, texts)]


def _replayable(layout: list[Item], calls: int) -> Iterator[Item]:
    """Yield the entries that a server will take back. `calls` is how many calls were whole."""
    kinds = ["message"]
    if calls == sum(entry["type"] == "function_call" for entry in layout):
        kinds.append("function_call")
    # Going backward finds the reasoning whose next item is lost, and going forward the ids whose
    # reasoning is.
    kept: list[Item | None] = []
    is_followed = False
    for entry in reversed(layout):
        if entry["type"] == "reasoning":
            # An open model's reasoning is not sealed. It needs that back only in a tool loop.
            has_content = entry.get("encrypted_content") or (calls and entry.get("content"))
            is_followed = is_followed and bool(has_content)
            kept.append(entry if is_followed else None)
        elif entry["type"] in kinds:
            is_followed = not entry.get("is_blank")  # A blank message is not sent.
            kept.append(entry)
        else:
            is_followed = False
            kept.append(None)
    follows_reasoning = False
    for each in reversed(kept):
        if each is None or each["type"] == "reasoning":
            follows_reasoning = each is not None
        if each is not None:
            yield {name: each[name] for name in each if follows_reasoning or name != "id"}
