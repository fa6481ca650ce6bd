"""What a handle watches: a task, a group or a periodic task, with its outcome and its progress."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

from runtime.concurrency.threads import CallOnLoop
from runtime.concurrency.wakeup import Wakeup

logger = logging.getLogger("runtime")

Status = Literal["waiting", "running", "completed", "failed", "cancelled"]
_REPORTS_KEPT = 256


class Work(ABC):
    """Submitted work, which settles exactly once.

    Only `report` may be called from another thread. `watchers` are called when the work settles. A
    failure is logged when the work is collected, unless `error_seen` was set.
    """

    def __init__(self, name: str, call_on_loop: CallOnLoop) -> None:
        self._call_on_loop = call_on_loop
        self.name = name
        self.status: Status = "waiting"
        self.error: Exception | None = None
        self.error_seen = False
        self.done = False
        self.watchers: dict[Callable[[Work], None], None] = {}
        self._reports: deque[bytes] | None = None
        self._reported = 0
        self._lock = threading.Lock()
        self._notify_pending = False
        self._changed = Wakeup()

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
        """Return the work that must end before this can. It is used to find deadlocks."""

    def stop_repeating(self, reason: Exception) -> None:  # noqa: B027
        """Start no further runs. Only periodic work has any, so by default this does nothing."""

    def state(self) -> Status:
        """Return the status that the handle shows."""
        return self.status

    def settle(self, status: Status, error: Exception | None = None) -> None:
        """Record the outcome, and tell waiters and watchers. Only the first call counts."""
        if self.done:
            return
        self.done, self.status, self.error = True, status, error
        self._notify()
        watchers, self.watchers = self.watchers, {}
        for watcher in watchers:
            watcher(self)

    async def wait_for_change(self) -> None:
        """Wait for progress or for the end."""
        await self._changed.wait()

    async def wait(self) -> None:
        """Wait until the work has settled."""
        while not self.done:
            await self.wait_for_change()

    def report(self, data: bytes) -> None:
        """Keep a progress report, from any thread. A burst of reports wakes the loop only once."""
        with self._lock:
            if self.done:
                return
            if self._reports is None:
                self._reports = deque(maxlen=_REPORTS_KEPT)
            self._reports.append(data)
            self._reported += 1
            pending, self._notify_pending = self._notify_pending, True
        if not pending:
            self._call_on_loop(self._notify)

    def report_after(self, position: int) -> tuple[int, bytes] | None:
        """Return the oldest report kept that follows `position`, with its own position."""
        with self._lock:
            if self._reports is None or position == self._reported:
                return None
            behind = min(self._reported - position, len(self._reports))
            return self._reported - behind + 1, self._reports[-behind]

    def _notify(self) -> None:
        self._notify_pending = False
        self._changed.notify()
