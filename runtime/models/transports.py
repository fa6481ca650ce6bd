"""Choose between the plain connections and those of the extra `fast`."""

import os
from contextlib import suppress

import sniffio

from runtime.models.connections import HttpConnections


def make_connections(max_idle: int, fast: bool = True) -> HttpConnections:
    wanted = fast and os.environ.get("SESSION_RUNTIME_FAST") != "0"
    if wanted and sniffio.current_async_library() == "asyncio":
        with suppress(ImportError):
            from runtime.models.fast import FastConnections

            return FastConnections(max_idle)
    return HttpConnections(max_idle)
