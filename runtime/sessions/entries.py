"""The sessions that are in memory, and which one leaves when there is no room."""

from collections import OrderedDict
from typing import TYPE_CHECKING

from runtime.agent.agent import Agent
from runtime.errors import OverloadedError
from runtime.sessions.store import ConversationStore
from runtime.values.keys import SessionKey

if TYPE_CHECKING:
    from runtime.sessions.run import TurnRun


class SessionEntry:
    """A session in memory. It has no task: only its open turns do."""

    __slots__ = ("agent", "key", "runs", "store")

    def __init__(self, key: SessionKey) -> None:
        self.key = key
        self.store = ConversationStore()
        # The one that took the latest turn.
        self.agent: Agent | None = None
        self.runs: list[TurnRun] = []

    def dispose(self) -> None:
        self.store.clear()
        self.agent = None


class Entries:
    """Busy entries are kept apart, so an eviction never has to look past them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._idle: OrderedDict[SessionKey, SessionEntry] = OrderedDict()
        self.busy: dict[SessionKey, SessionEntry] = {}
        self.peak = 0
        self.evictions = 0

    def __len__(self) -> int:
        return len(self._idle) + len(self.busy)

    def __contains__(self, key: SessionKey) -> bool:
        return key in self.busy or key in self._idle

    def touch(self, key: SessionKey) -> None:
        if key in self._idle:
            self._idle.move_to_end(key)

    def acquire(self, key: SessionKey) -> SessionEntry:
        """Return the session's entry, marked as busy."""
        entry = self.busy.get(key) or self._idle.pop(key, None)
        if entry is None:
            if len(self) >= self._capacity:
                self._evict()
            entry = SessionEntry(key)
        self.busy[key] = entry
        self.peak = max(self.peak, len(self))
        return entry

    def release(self, entry: SessionEntry) -> None:
        entry.store.pack()
        self._idle[entry.key] = self.busy.pop(entry.key)

    def discard(self, key: SessionKey) -> None:
        """Forget the session, unless it is busy."""
        if entry := self._idle.pop(key, None):
            entry.dispose()

    def clear(self) -> None:
        for key in list(self._idle):
            self.discard(key)

    def _evict(self) -> None:
        if not self._idle:
            raise OverloadedError(
                f"All {self._capacity} sessions in memory have open turns. "
                "Try again shortly, or raise Limits.max_sessions."
            )
        self.discard(next(iter(self._idle)))
        self.evictions += 1
