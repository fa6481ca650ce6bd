"""Put tool calls together from their fragments."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from runtime.models.draft import Allowance
from runtime.models.wire import dump, is_object, parse
from runtime.validation import mend_surrogates, utf8_size
from runtime.values.messages import ToolCall

_CALL_BYTES = 32  # What a call costs by itself, so that empty ones are bounded too.


class MalformedError(Exception):
    """A field of a chunk has the wrong type."""


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra_content: Any = None

    @property
    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        return isinstance(parse(mend_surrogates("".join(self.pieces))), dict)


class Calls:
    """Servers omit, reuse and change both index and id, so neither alone marks a new call."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._by_id: dict[str, _Call] = {}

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
            self._allowance.spend(_CALL_BYTES)
            self._calls.append(call := _Call())
        if index is not None and self._by_index.get(index) is not call:
            self._allowance.spend(1)
            self._by_index[index] = call
        if id_ and not call.id:
            self._allowance.spend(utf8_size(id_))
            call.id, self._by_id[id_] = id_, call
        if name and name != call.name:
            self._allowance.spend(utf8_size(name))
            call.name += name
        if arguments:
            self._allowance.spend(utf8_size(arguments))
            call.pieces.append(arguments)
        if extra_content and extra_content != call.extra_content:
            call.extra_content = keep(extra_content, self._allowance)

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


def keep(value: Any, allowance: Allowance) -> Any:
    """Return `value` as JSON that can be stored and sent again, and count its size."""
    text = to_text(value)
    allowance.spend(utf8_size(text))
    return parse(text)


def to_text(value: Any) -> str:
    try:
        return dump(value)
    except (ValueError, RecursionError):
        raise MalformedError from None


def _starts_another(call: _Call, id_: str, name: str, arguments: str) -> bool:
    if not name or not call.name:
        return False
    has_new_id = bool(id_) and id_ != call.id
    if name != call.name:
        # Before any arguments, this is the rest of a name that came in pieces.
        return has_new_id or bool(call.pieces)
    if has_new_id:
        return not call.pieces or call.is_whole
    return arguments.lstrip().startswith("{") and call.is_whole
