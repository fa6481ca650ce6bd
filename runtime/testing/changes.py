"""Waiting for a condition with no polling."""

from collections.abc import Callable

import anyio


class Changes:
    """Wakes waiters when something changed. It can be made outside an event loop."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def announce(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        await anyio.lowlevel.checkpoint()
        while not condition():
            self._event = self._event or anyio.Event()
            await self._event.wait()
