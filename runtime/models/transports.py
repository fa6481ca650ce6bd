"""Choose between the plain connections and those of the extra `fast`."""

import os
from contextlib import suppress
from importlib import import_module, metadata

import anyio
import sniffio

from runtime.models.connections import HttpConnections

_OLDEST_AIOHTTP = (3, 12)


def _load_fast() -> type[HttpConnections]:
    with suppress(ImportError):
        # The host may have an aiohttp of its own, which nobody chose for us.
        if tuple(map(int, metadata.version("aiohttp").split(".")[:2])) >= _OLDEST_AIOHTTP:
            fast: type[HttpConnections] = import_module("runtime.models.fast").FastConnections
            return fast
    return HttpConnections


async def make_connections(max_idle: int, fast: bool = True) -> HttpConnections:
    wanted = fast and os.environ.get("SESSION_RUNTIME_FAST") != "0"
    if wanted and sniffio.current_async_library() == "asyncio":
        return (await anyio.to_thread.run_sync(_load_fast))(max_idle)
    return HttpConnections(max_idle)
