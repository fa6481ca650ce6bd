"""What a handle watches: a task, a group or a series, with one outcome and its progress."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import anyio

if TYPE_CHECKING:
    from runtime.pool.dispatcher import Dispatcher

logger = logging.getLogger("runtime")

Status = Literal["waiting", "running", "completed", "failed", "cancelled"]
_REPORTS_KEPT = 256


class Work(ABC):
    def __init__(self, dispatcher: "Dispatcher", name: str) -> None:
        self.dispatcher = dispatcher
        self.name = name
        self.status: Status = "waiting"
        self.error: Exception | None = None
        self.error_seen = False
        self.done = False
        self.watchers: dict[Callable[[Work], None], None] = {}
        self._reports: deque[bytes] | None = None
        self._reported = 0
        self._lock = threading.Lock()
        self._waking = False
        self._changed: anyio.Event | None = None

    def __del__(self) -> None:
        if self.status == "failed" and not self.error_seen:
            logger.error("%s failed, and nobody asked why.", self.name, exc_info=self.error)

    @abstractmethod
    def cancel(self, reason: Exception) -> None:
        """Stop, and give `reason` to whoever asks for the result."""

    @abstractmethod
    def value(self) -> Any:
        """Return a new copy of the result."""

    @abstractmethod
    def needs(self) -> Iterable["Work"]:
        """Return work that must end before this can."""

    def state(self) -> Status:
        return self.status

    def settle(self, status: Status, error: Exception | None = None) -> None:
        if self.done:
            return
        self.done, self.status, self.error = True, status, error
        self._announce()
        watchers, self.watchers = self.watchers, {}
        for watcher in watchers:
            watcher(self)

    async def change(self) -> None:
        """Wait for progress or for the end."""
        if self._changed is None:
            self._changed = anyio.Event()
        await self._changed.wait()

    async def wait(self) -> None:
        while not self.done:
            await self.change()

    def report(self, data: bytes) -> None:
        """Keep a report, from any thread. A flood of them wakes the loop once."""
        with self._lock:
            if self.done:
                return
            if self._reports is None:
                self._reports = deque(maxlen=_REPORTS_KEPT)
            self._reports.append(data)
            self._reported += 1
            waking, self._waking = self._waking, True
        if not waking:
            self.dispatcher.wake(self._announce)

    def report_after(self, position: int) -> tuple[int, bytes] | None:
        """Return the oldest report kept that follows `position`, with its own position."""
        with self._lock:
            if self._reports is None or position == self._reported:
                return None
            behind = min(self._reported - position, len(self._reports))
            return self._reported - behind + 1, self._reports[-behind]

    def _announce(self) -> None:
        self._waking = False
        changed, self._changed = self._changed, None
        if changed is not None:
            changed.set()
