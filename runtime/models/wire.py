"""JSON as it goes to and comes from a model server."""

import base64
import json
import re
import secrets
from typing import Any

from pydantic_core import from_json

from runtime.validation import mend_surrogates

# A multiple of three, so that the pieces' base64 can be joined.
_PIECE_BYTES = 3 * 2**16
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")


class Base64:
    """A JSON string of `prefix` and then `data` in base64.

    It is encoded in pieces, and `dump` does not scan it, so no step holds the GIL for long.
    """

    def __init__(self, data: bytes, prefix: str = "") -> None:
        view, starts = memoryview(data), range(0, len(data), _PIECE_BYTES)
        encoded = (base64.b64encode(view[at : at + _PIECE_BYTES]).decode() for at in starts)
        self.pieces = [json.dumps(prefix)[1:-1], *encoded]

    def __str__(self) -> str:
        return "".join(self.pieces)


def dump(value: Any) -> str:
    files: list[Base64] = []
    mark = ""

    def set_aside(found: object) -> str:
        nonlocal mark
        if not isinstance(found, Base64):
            raise TypeError(f"Object of type {type(found).__name__} is not JSON serializable")
        files.append(found)
        mark = mark or secrets.token_hex(16)  # Random, so that no text in the value can hold it.
        return mark

    text = mend_surrogates(
        json.dumps(
            value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=set_aside
        )
    )
    if not files:
        return text
    # One wide character would make Python widen the whole request, and encode it slowly.
    first, *rest = _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text).split(mark)
    pieces = [first]
    for file, after in zip(files, rest, strict=True):
        pieces += (*file.pieces, after)
    return "".join(pieces)


def parse(text: str) -> Any:
    """Return the value of `text`, or `text` itself if it is not JSON."""
    try:
        return from_json(text)
    except ValueError:
        pass
    try:
        # Slower, but it takes half of a surrogate pair, and a raw line break in a string.
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text


def is_object(text: str) -> bool:
    """Whether the strictest server would take `text` as a JSON object."""
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except (ValueError, TypeError):
        return False
