"""JSON as it goes to and comes from a model server."""

import json
from typing import Any

from pydantic_core import from_json

from runtime.validation import mend_surrogates

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def dump(value: Any) -> str:
    return mend_surrogates(_encode(value))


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
