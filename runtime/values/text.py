"""Make users' text and metadata safe to store and send."""

import json
from collections.abc import Mapping
from typing import Any

from runtime.values.errors import InvalidInputError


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
        raise InvalidInputError(
            f"{name} is longer than {max_bytes} bytes. "
            "Shorten it, or raise Limits.max_message_bytes."
        )
    return text


def encode_metadata(metadata: Mapping[str, Any] | None, max_bytes: int) -> str | None:
    """Return `metadata` as JSON, which the caller can no longer change. Empty gives None."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise InvalidInputError("metadata must be a mapping with str keys.")
    if not metadata:
        return None
    try:
        text = json.dumps(
            dict(metadata), ensure_ascii=False, allow_nan=False, separators=(",", ":")
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"metadata must hold only JSON values: {error}.") from None
    return check_text("metadata", text, max_bytes)
