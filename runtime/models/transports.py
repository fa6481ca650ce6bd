"""Choose between the plain connections and those of the extra `fast`."""

import os
from contextlib import suppress

import sniffio
from pydantic import TypeAdapter, ValidationError

from runtime.errors import InvalidInputError
from runtime.models.connections import HttpConnections


def _is_allowed() -> bool:
    try:
        return TypeAdapter(bool).validate_python(os.environ.get("SESSION_RUNTIME_FAST") or True)
    except ValidationError:
        raise InvalidInputError("SESSION_RUNTIME_FAST must be 0 or 1.") from None


def make_connections(max_idle: int, fast: bool = True) -> HttpConnections:
    if fast and _is_allowed() and sniffio.current_async_library() == "asyncio":
        with suppress(ImportError):
            from runtime.models.fast import FastConnections

            return FastConnections(max_idle)
    return HttpConnections(max_idle)
