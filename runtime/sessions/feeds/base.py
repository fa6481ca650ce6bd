"""What the two kinds of feed share: opening, closing, and waiting for news."""

import math
import weakref
from abc import ABC, abstractmethod
from typing import Generic, Self, TypeVar

import anyio

from runtime.errors import ConflictError
from runtime.sessions.parts import Parts
from runtime.sessions.watcher import Watch

T = TypeVar("T")


class BaseFeed(ABC, Generic[T]):
    """A read that is cancelled or fails loses nothing: the next one goes on from there."""

    def __init__(self, parts: Parts, tenant: str, path: str) -> None:
        self._parts = parts
        self._tenant = tenant
        self._path = path
        self._watch: Watch | None = None
        self._look_at = math.inf
        self._is_closed = False
        self._reading: anyio.CancelScope | None = None

    @abstractmethod
    async def _begin(self, watch: Watch) -> None:
        """Find the starting point."""

    @abstractmethod
    async def _next(self, watch: Watch) -> T: ...

    async def _open(self) -> Watch:
        if self._watch is None:
            watcher = self._parts.watcher
            watch = await watcher.open(self._tenant, self._path)
            try:
                await self._begin(watch)
            except BaseException:
                watcher.close(watch)
                raise
            self._watch, self._look_at = watch, watcher.next_look(watch)
            weakref.finalize(self, watcher.close_later, watch)
        return self._watch

    async def _wait(self, watch: Watch, seen: int) -> None:
        await self._parts.watcher.wait(watch, seen, self._look_at)

    @property
    def _must_look(self) -> bool:
        return self._look_at < math.inf and anyio.current_time() >= self._look_at

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """End the feed, also for a task that is reading it."""
        self._parts.services.check_thread()
        self._is_closed = True
        if self._reading:
            self._reading.cancel()
        if self._watch:
            self._parts.watcher.close(self._watch)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._parts.services.check_thread()
        if self._reading:
            raise ConflictError("Another task is reading this feed. Open one for each reader.")
        if not self._is_closed:
            try:
                with anyio.CancelScope() as self._reading:
                    return await self._next(await self._open())
            finally:
                self._reading = None
        await self.aclose()  # It may have been closed while it opened.
        raise StopAsyncIteration
