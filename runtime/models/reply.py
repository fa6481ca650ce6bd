"""Put a reply together from the fragments that a server streams, whatever the provider.

A provider's reader extends `BaseReader`. It adds text and reasoning to a `ReplyBuffer` and
fragments of tool calls to a `ToolCallBuffer`. Both count their bytes against one `ByteBudget`, so
that a server cannot make a reply grow without bound.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runtime.errors import ErrorKind, ModelError, too_long
from runtime.models.route import Route
from runtime.models.think_tags import ThinkTags
from runtime.models.wire import dump, is_object, parse
from runtime.validation import mend_surrogates, utf8_size
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Sink

# Each call counts for this many bytes more, so that a stream of empty calls is bounded too.
_CALL_BYTES = 32
_CAPPED_FINISHES = ("length", "model_length", "max_tokens")
_MAX_TOKEN_COUNT = 2**31
# Keep-alives come seconds apart, so this allows over an hour of silent thinking, but not for ever.
_MAX_SIGNS_OF_LIFE = 1000
# Of a name that comes in pieces, each of which copies the name so far.
_MAX_NAME_LENGTH = 1024
# The braces, quotes and escapes of JSON. An escape can be cut off by the end of the text.
_STRUCTURE = re.compile(r'[{}"]|\\.?', re.DOTALL)


class ByteBudget:
    """The bytes that all parts of one reply may hold together."""

    __slots__ = ("max_bytes", "used")

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used = 0

    def spend(self, size: int) -> None:
        self.used += size
        if self.used > self.max_bytes:
            raise too_long(self.max_bytes)


class TextBuffer:
    """Text that comes in deltas, and is passed on as valid Unicode."""

    __slots__ = ("_budget", "_emit", "_half", "_pieces")

    def __init__(self, emit: Callable[[str], None], budget: ByteBudget) -> None:
        self._emit = emit
        self._budget = budget
        self._pieces: list[str] = []
        self._half = ""  # The first half of a surrogate pair, waiting for the second.

    def add(self, piece: str) -> None:
        if piece.isascii() and not self._half:
            size = len(piece)
        else:
            piece, self._half = self._half + piece, ""
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half = piece[:-1], piece[-1]
            piece = mend_surrogates(piece)
            size = utf8_size(piece)
        if size:
            budget = self._budget  # This is `spend`, without a call for every token.
            budget.used += size
            if budget.used > budget.max_bytes:
                raise too_long(budget.max_bytes)
            self._pieces.append(piece)
            self._emit(piece)

    def finish(self) -> str:
        if self._half:
            self._half = ""
            self.add("\ufffd")
        return "".join(self._pieces)


class ReplyBuffer:
    """The text and reasoning of one reply, which go to the sink as they come."""

    __slots__ = ("budget", "reasoning", "tags", "text")

    def __init__(self, sink: Sink) -> None:
        self.budget = ByteBudget(sink.max_bytes)
        self.text = TextBuffer(sink.text, self.budget)
        self.reasoning = TextBuffer(sink.reasoning, self.budget)
        self.tags = ThinkTags()

    def without_thoughts(self, piece: str | None) -> str:
        """Pass on the reasoning in a piece of content, and return its text. None ends a block."""
        thought, text = self.tags.release() if piece is None else self.tags.split(piece)
        if thought:
            self.reasoning.add(thought)
        return text

    def add_content(self, piece: str | None) -> str:
        """Pass on both the reasoning and the text in a piece of content, and return the text."""
        if text := self.without_thoughts(piece):
            self.text.add(text)
        return text


class MalformedError(Exception):
    """A field of a chunk has the wrong type."""


@dataclass(slots=True)
class _Nesting:
    """How deep in objects a JSON text is at its end, found in one pass over its pieces."""

    depth: int = 0
    is_in_string: bool = False
    is_in_escape: bool = False

    def add(self, piece: str) -> None:
        start, self.is_in_escape = int(self.is_in_escape), False
        for token in _STRUCTURE.findall(piece, start):
            if token == '"':
                self.is_in_string = not self.is_in_string
            elif token == "\\":
                self.is_in_escape = True
            elif not self.is_in_string:
                self.depth += (token == "{") - (token == "}")


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra_content: Any = None
    _nesting: _Nesting = field(default_factory=_Nesting)
    _pieces_seen: int = 0
    _was_parsed: bool = False
    _is_whole: bool = False

    @property
    def is_whole(self) -> bool:
        """It can be asked after every piece, so it parses only once, when the braces close."""
        if new := self.pieces[self._pieces_seen :]:
            self._pieces_seen, self._is_whole = len(self.pieces), False
            nesting = self._nesting
            nesting.add("".join(new))
            is_open = nesting.depth or nesting.is_in_string
            if not (is_open or self._was_parsed) and new[-1].rstrip().endswith("}"):
                self._was_parsed = True
                self._is_whole = isinstance(parse(mend_surrogates("".join(self.pieces))), dict)
        return self._is_whole


class ToolCallBuffer:
    """Puts tool calls together from their fragments.

    Servers omit, reuse and change both the index and the id of a call, so neither alone shows
    that a new call has begun.
    """

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int, _PartialCall] = {}
        self._by_id: dict[str, _PartialCall] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, index: int | None, id_: str, name: str, arguments: str, extra_content: Any = None
    ) -> None:
        if not (id_ or name or arguments or extra_content):
            return

        last = self._calls[-1] if self._calls else None
        call = self._by_id.get(id_, last) if index is None else self._by_index.get(index)
        if call is None and not name and not id_:
            call = last
        if call is None or _starts_another(call, id_, name, arguments):
            self._budget.spend(_CALL_BYTES)
            self._calls.append(call := _PartialCall())
        if index is not None and self._by_index.get(index) is not call:
            self._budget.spend(1)
            self._by_index[index] = call
        if id_ and not call.id:
            self._budget.spend(utf8_size(id_))
            call.id, self._by_id[id_] = id_, call
        if name and name != call.name:
            if call.name and len(call.name) + len(name) > _MAX_NAME_LENGTH:
                raise MalformedError
            self._budget.spend(utf8_size(name))
            call.name += name
        if arguments:
            self._budget.spend(utf8_size(arguments))
            call.pieces.append(arguments)
        if extra_content and extra_content != call.extra_content:
            call.extra_content = keep(extra_content, self._budget)

    def drop_unfinished(self, *, empty_too: bool) -> bool:
        """Forget calls whose arguments stop short. Return whether there were any."""
        before = self._calls
        self._calls = [
            call
            for call in before
            if is_object(text := mend_surrogates("".join(call.pieces)))
            or not (text.strip() or (empty_too and call is before[-1]))
        ]
        return len(self._calls) < len(before)

    def finish(self) -> tuple[tuple[ToolCall, ...], dict[str, Any]]:
        """Return the calls, and their `extra_content` by id."""
        calls: dict[str, ToolCall] = {}
        extras = {}
        for call in self._calls:
            if not call.name:
                raise MalformedError
            id_ = mend_surrogates(call.id)
            while not id_ or id_ in calls:
                id_ = secrets.token_hex(5)[:9]  # Mistral takes only nine letters or digits.
            arguments = mend_surrogates("".join(call.pieces))
            calls[id_] = ToolCall(
                id_, mend_surrogates(call.name), arguments if arguments.strip() else "{}"
            )
            if call.extra_content:
                extras[id_] = call.extra_content
        return tuple(calls.values()), extras


def keep(value: Any, budget: ByteBudget) -> Any:
    """Return `value` as JSON that can be stored and sent again, and count its size."""
    text = to_text(value)
    budget.spend(utf8_size(text))
    return parse(text)


def typed_field(fields: Any, name: str, kind: type) -> Any:
    """Return the field, or the empty value of `kind` if it is absent."""
    if type(fields) is not dict:
        raise MalformedError
    if (value := fields.get(name)) is None:
        return kind()
    if type(value) is not kind:
        raise MalformedError
    return value


def to_text(value: Any) -> str:
    try:
        return dump(value)
    except (ValueError, RecursionError):
        raise MalformedError from None


def _starts_another(call: _PartialCall, id_: str, name: str, arguments: str) -> bool:
    if not name or not call.name:
        return False
    has_new_id = bool(id_) and id_ != call.id
    if name != call.name:
        # Before any arguments, this is the rest of a name that came in pieces.
        return has_new_id or bool(call.pieces)
    if has_new_id:
        return not call.pieces or call.is_whole
    return arguments.lstrip().startswith("{") and call.is_whole


class BaseReader:
    """Gathers a reply, and judges whether it is complete. A provider adds the parsing.

    `author` is a hash of the model's address and name. It is stored with any provider-specific
    state in the reply, so that this state is only ever sent back to the same model.
    """

    def __init__(self, sink: Sink, route: Route, author: str) -> None:
        self.is_whole = False
        self.is_over = False
        self._route = route
        self._author = author
        self._reply = ReplyBuffer(sink)
        self._calls = ToolCallBuffer(self._reply.budget)
        self._finish_reason = ""
        self._is_thinking = False
        self._signs_of_life = 0

    def _is_sign_of_life(self) -> bool:
        """Whether an event with no content is progress, as it is while a model thinks silently."""
        self._signs_of_life += self._is_thinking
        return self._is_thinking and self._signs_of_life <= _MAX_SIGNS_OF_LIFE

    def _conclude(self) -> tuple[PromptMessage, dict[str, Any]]:
        """Return the message and its calls' `extra_content`, and settle the finish reason."""
        if not self.is_whole:
            raise self._failure("ended its answer before the reply was finished")
        is_capped = self._finish_reason in _CAPPED_FINISHES
        if is_capped:
            self._calls.drop_unfinished(empty_too=True)
        elif not self._finish_reason and self._calls.drop_unfinished(empty_too=False):
            raise self._failure("ended its answer in the middle of a tool call")
        try:
            calls, extras = self._calls.finish()
        except MalformedError:
            raise self._failure("sent a tool call with no name") from None
        self._reply.add_content(None)
        reasoning, text = self._reply.reasoning.finish(), self._reply.text.finish()
        if is_capped and not calls and not text.strip():
            raise self._failure("hit the output cap before any reply. Raise max_tokens", False)
        self._finish_reason = self._finish_reason or ("tool_calls" if calls else "stop")
        return PromptMessage(Role.ASSISTANT, text, calls, reasoning=reasoning), extras

    def _failure(self, what: str, retryable: bool = True) -> ModelError:
        message = f"{self._route.base_url} {what}."
        return ModelError(message, kind=ErrorKind.INCOMPLETE, retryable=retryable)


def token_count(counts: Any, name: str) -> int:
    """Return the count, or 0 if it is missing or absurd. A bad count must not fail a reply."""
    count = counts.get(name) if isinstance(counts, dict) else None
    return int(count) if isinstance(count, int | float) and 0 <= count < _MAX_TOKEN_COUNT else 0
