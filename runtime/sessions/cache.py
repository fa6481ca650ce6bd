"""The sessions that the registry holds in memory: how they are filled, and which one leaves."""

from collections import OrderedDict
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent
from runtime.errors import OverloadedError
from runtime.sessions.run_writes import RunEnded
from runtime.sessions.store import ConversationStore, Tail, extend_tail
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.fair_reads import ReadLane
from runtime.storage.group_commit import GroupCommit
from runtime.values.keys import SessionKey
from runtime.values.records import PastTurn, SessionRecord


class SessionEntry:
    """A session in memory. It has no task: only its open turns do."""

    __slots__ = ("agent", "key", "store")

    def __init__(self, key: SessionKey) -> None:
        self.key = key
        self.store = ConversationStore()
        # The one that took the latest turn.
        self.agent: Agent | None = None

    def dispose(self) -> None:
        self.store.clear()
        self.agent = None


class SessionCache:
    """The only code that changes a `ConversationStore`, and only with what storage has committed.

    Entries with open turns are kept apart, so an eviction never has to look past them.
    """

    def __init__(self, reads: ReadLane, commits: GroupCommit, capacity: int) -> None:
        self._reads = reads
        self._capacity = capacity
        self._idle: OrderedDict[SessionKey, SessionEntry] = OrderedDict()
        self.busy: dict[SessionKey, SessionEntry] = {}
        self.peak = self.loads = self.evictions = 0
        commits.subscribe(self._apply_commit)

    def __len__(self) -> int:
        return len(self._idle) + len(self.busy)

    def __contains__(self, key: SessionKey) -> bool:
        return key in self.busy or key in self._idle

    def touch(self, key: SessionKey) -> None:
        if key in self._idle:
            self._idle.move_to_end(key)

    def has_room(self, key: SessionKey) -> bool:
        return key in self.busy or len(self.busy) < self._capacity

    def acquire(self, key: SessionKey) -> None:
        """Keep the session in memory until `release`. Raise if there is no room for it."""
        entry = self.busy.get(key) or self._idle.pop(key, None)
        if entry is None:
            if len(self) >= self._capacity:
                self._evict()
            entry = SessionEntry(key)
        self.busy[key] = entry
        self.peak = max(self.peak, len(self))

    def release(self, key: SessionKey) -> None:
        entry = self._idle[key] = self.busy.pop(key)
        entry.store.pack()

    async def load(self, session: SessionRecord, last: int, agent: Agent, reach: int) -> Tail:
        """Return the history up to turn `last`. Only a session's running turn calls this."""
        entry = self.busy[session.key]
        entry.agent = agent
        known = entry.store.snapshot().valid_for(session)
        reader = self._reads.of(session.key)
        tail, was_read = await extend_tail(reader, known, last, reach)
        if not tail.marks.are_those_of(session):
            tail = tail._replace(marks=await reader.marks(session.id))
        elif tail.marks.cut != session.cut:
            tail = tail._replace(marks=tail.marks._replace(cut=session.cut))
        # The session may have been deleted during the read, which would have stopped the run.
        await checkpoint_if_cancelled()
        self.loads += was_read
        entry.store.replace(tail)
        return tail

    def clear(self) -> None:
        for key in list(self._idle):
            self._discard(key)

    def _apply_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        entry = self.busy.get(write.key)
        if outcome.session is None:
            self._discard(write.key)
            if entry is not None:
                entry.store.clear()
        elif entry and isinstance(write, RunEnded) and outcome.result and write.transcript:
            messages = (*write.transcript, write.message) if write.message else write.transcript
            entry.store.add(outcome.session, PastTurn.of(outcome.result, messages))

    def _discard(self, key: SessionKey) -> None:
        if entry := self._idle.pop(key, None):
            entry.dispose()

    def _evict(self) -> None:
        if not self._idle:
            raise OverloadedError(
                f"All {self._capacity} sessions in memory have open turns. "
                "Try again shortly, or raise Limits.max_sessions."
            )
        self._discard(next(iter(self._idle)))
        self.evictions += 1
