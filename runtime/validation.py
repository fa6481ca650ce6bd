"""Check what callers pass: choices, counts, text, metadata and settings."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from runtime.errors import InvalidInputError

Choice = TypeVar("Choice", bound=StrEnum)

# pydantic lists all faults or none, and listing a million takes seconds.
_MAX_DESCRIBED = 1000


def check_choice(name: str, value: object, choices: type[Choice]) -> Choice:
    try:
        return choices(value)  # type: ignore[arg-type]
    except ValueError:
        raise InvalidInputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r:.40}."
        ) from None


def check_count(name: str, value: int | None, least: int = 0) -> None:
    """Refuse anything but None or an int of at least `least`."""
    if value is not None and (type(value) is not int or value < least):
        raise InvalidInputError(f"{name} must be an int of {least} or more, not {value!r}.")


def check_time(name: str, value: datetime) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidInputError(
            f"{name} must be a datetime with a time zone, such as datetime.now(UTC)."
        )
    return value


def takes_arguments(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with that many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def mend_surrogates(text: str) -> str:
    """Join the halves of surrogate pairs, and turn each lone half into U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def check_text(name: str, text: str, max_bytes: int) -> str:
    """Return `text` as it will be stored."""
    if not isinstance(text, str):
        raise InvalidInputError(f"{name} must be a str, not {type(text).__name__}.")
    # Characters are counted first, so that a huge text is refused without being encoded.
    if len(text) > max_bytes or utf8_size(text := mend_surrogates(text)) > max_bytes:
        raise _too_long(name, max_bytes)
    return text


def _too_long(name: str, max_bytes: int) -> InvalidInputError:
    return InvalidInputError(
        f"{name} is longer than {max_bytes} bytes. Shorten it, or raise Limits.max_message_bytes."
    )


def join_text(name: str, lines: Sequence[str], max_bytes: int) -> str:
    """Join the lines, unless their lengths alone show that the text would be too long."""
    if sum(map(len, lines)) > max_bytes:
        raise _too_long(name, max_bytes)
    return "\n".join(lines)


def _room_after(value: object, room: int) -> int:
    """Subtract the least that `value` takes as JSON. Stop looking once the room is negative."""
    if isinstance(value, str):
        return room - len(value) - 2
    if isinstance(value, dict | list | tuple):
        room -= len(value) + 1
        for each in chain.from_iterable(value.items()) if isinstance(value, dict) else value:
            if room < 0:
                break
            room = _room_after(each, room)
        return room
    return room - 1 - (value.bit_length() // 4 if isinstance(value, int) else 0)


def encode_json(name: str, value: object, max_bytes: int, **options: Any) -> str:
    """Return `value` as JSON text. The work of refusing a huge one is bounded by `max_bytes`."""
    try:
        fits = _room_after(value, max_bytes) >= 0
        text = json.dumps(value, ensure_ascii=False, **options) if fits else None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name} must hold only JSON values: {error}.") from None
    if text is None:
        raise _too_long(name, max_bytes)
    return check_text(name, text, max_bytes)


def encode_metadata(metadata: Mapping[str, Any] | None, max_bytes: int) -> str | None:
    """Return `metadata` as JSON, which the caller can no longer change. Empty gives None."""
    if metadata is None:
        return None
    if isinstance(metadata, Mapping) and len(metadata) * len('"":0,') > max_bytes:
        raise _too_long("metadata", max_bytes)
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise InvalidInputError("metadata must be a mapping with str keys.")
    if not metadata:
        return None
    return encode_json(
        "metadata", dict(metadata), max_bytes, allow_nan=False, separators=(",", ":")
    )


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise InvalidInputError(
                f"This needs the extra '{extra}', and {module} is missing. "
                f"Install session-runtime with it: pip install '.[{extra}]' in its folder."
            )


def describe(error: ValidationError) -> str:
    """Name each wrong field and its fault. Values are left out, since one may be a secret."""
    if error.error_count() > _MAX_DESCRIBED:
        return f"{error.error_count()} values are wrong"
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"].rstrip(".")]))
        for fault in error.errors()
    )


class ValidatedModel(BaseModel):
    """Frozen, validated fields. A wrong or unknown one raises `InvalidInputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    if not TYPE_CHECKING:  # Type checkers keep the signature made from the fields.

        def __init__(self, *unnamed: Any, **fields: Any) -> None:
            if unnamed:
                first = next(iter(type(self).model_fields))
                raise TypeError(f"Name each argument of {type(self).__name__}, as in {first}=...")
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise InvalidInputError(f"{type(self).__name__}: {describe(error)}.") from None
