"""HTTP connections to model servers. Nothing here knows a provider's protocol.

`connections.py` lends connections, one to each model call. They come from one of two clients:
`plain.py` (httpcore, on any event loop) or `fast.py` (httptools, on asyncio, with the extra
`fast`). `make_connections` chooses between them.
"""

import os
from contextlib import suppress

import sniffio
from pydantic import TypeAdapter, ValidationError

from runtime.errors import InvalidInputError
from runtime.transport.connections import HttpConnections


def _is_allowed() -> bool:
    try:
        return TypeAdapter(bool).validate_python(os.environ.get("SESSION_RUNTIME_FAST") or True)
    except ValidationError:
        raise InvalidInputError("SESSION_RUNTIME_FAST must be 0 or 1.") from None


def make_connections(max_idle: int, fast: bool = True) -> HttpConnections:
    if fast and _is_allowed() and sniffio.current_async_library() == "asyncio":
        with suppress(ImportError):
            from runtime.transport.fast import FastConnections

            return FastConnections(max_idle)
    return HttpConnections(max_idle)
