"""Turn what a tool returned into text. The tool has run, so as little as possible may be lost."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from runtime.validation import mend_surrogates
from runtime.values.attachments import Attachment

_MAX_DEPTH = 32


def result_text(value: object) -> str | None:
    """Return the value as JSON, unless it is text. Return None if it has nothing to show."""
    if isinstance(value, str):
        return value
    try:
        text = to_json(value, inf_nan_mode="null", fallback=_stand_in).decode()
    except ValueError:
        text = to_json(_salvage(value, {}, 0), inf_nan_mode="null").decode()
    return None if text == f'"{_type_name(value)}"' else text


def lift_attachments(value: object) -> tuple[Any, tuple[Attachment, ...]]:
    """Take the attachments out of nested lists and dicts, and leave a placeholder for each."""
    found = []
    copies: dict[int, object] = {}

    def lift(item: object, depth: int) -> object:
        if isinstance(item, Attachment):
            found.append(item)
            return item.ref.placeholder
        if not isinstance(item, dict | list | tuple) or depth > _MAX_DEPTH:
            return item
        if id(item) not in copies:
            copies[id(item)] = _type_name(item)  # This stands for it inside itself.
            if isinstance(item, dict):
                copies[id(item)] = {key: lift(each, depth + 1) for key, each in item.items()}
            else:
                copies[id(item)] = [lift(each, depth + 1) for each in item]
        return copies[id(item)]

    lifted = lift(value, 0)
    return (lifted if found else value), tuple(found)


def _stand_in(value: Any) -> Any:
    """Return something that pydantic can write, in place of a value of a type that it cannot."""
    with suppress(Exception):  # These methods are the host's code.
        if hasattr(value, "tolist"):  # Arrays, and NumPy's numbers.
            return value.tolist()
        if hasattr(value, "keys"):  # Rows of a database, and data frames.
            return dict(value)
        if hasattr(value, "_asdict"):
            return value._asdict()
        if isinstance(value, deque | range | Set):
            return list(value)
        # An object's attributes may be private, so only what it says of itself is shown.
        if (text := str(value)) != object.__repr__(value):
            return text
    return _type_name(value)


def _salvage(value: Any, seen: dict[int, object], depth: int) -> Any:
    """Keep the parts that can be written. `seen` holds its objects, so no id is used again."""
    if isinstance(value, str):
        return mend_surrogates(value)
    if id(value) in seen or depth > _MAX_DEPTH:
        return _type_name(value)
    with suppress(ValueError):
        return to_jsonable_python(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes of binary data>"
    seen[id(value)] = value
    if isinstance(value, BaseModel):
        try:
            value = value.model_dump()  # It leaves out the fields that the model excludes.
        except ValueError:
            return _type_name(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            str(_salvage(key, {}, depth + 1)): _salvage(item, seen, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_salvage(item, seen, depth + 1) for item in value]
    stand_in = _stand_in(value)
    if not isinstance(stand_in, list | dict):
        del seen[id(value)]  # It holds nothing, so it cannot be part of a cycle.
    return _salvage(stand_in, seen, depth + 1)


def _type_name(value: object) -> str:
    return f"<{type(value).__name__}>"
