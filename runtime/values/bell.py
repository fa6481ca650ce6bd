"""A wake-up that can be given again and again, for the path of every token."""

import asyncio
from collections.abc import Awaitable
from typing import Protocol

import sniffio


class Bell(Protocol):
    """anyio's event serves once, and making one costs more than reading a token does."""

    def wait(self) -> Awaitable[object]:
        """Wait for the next ring."""

    def ring(self) -> None:
        """Wake all who wait now."""


class _AsyncioBell(asyncio.Event):
    def ring(self) -> None:
        self.set()
        self.clear()


class _TrioBell:
    def __init__(self) -> None:
        from trio.lowlevel import ParkingLot  # Programs on asyncio need not pay for the import.

        self._lot = ParkingLot()

    def wait(self) -> Awaitable[object]:
        return self._lot.park()

    def ring(self) -> None:
        self._lot.unpark_all()


def new_bell() -> Bell:
    return _AsyncioBell() if sniffio.current_async_library() == "asyncio" else _TrioBell()
