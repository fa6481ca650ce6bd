"""The sessions that the registry holds in memory: how they are filled, and which one leaves."""

from collections import OrderedDict
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import AnyAgent
from runtime.errors import OverloadedError
from runtime.sessions.run_writes import RunEnded
from runtime.sessions.store import ConversationStore, Tail, extend_tail, verify_tail
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.fair_reads import ReadLane
from runtime.storage.group_commit import GroupCommit
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits
from runtime.values.records import Landmark, PastTurn, SessionRecord

# A session that would take more than this part of the cache is read again for each turn.
_LARGEST_PART = 8


class SessionEntry:
    """A session in memory. It has no task: only its open turns do."""

    __slots__ = ("agent", "is_unverified", "key", "last_state", "size", "store")

    def __init__(self, key: SessionKey) -> None:
        self.key = key
        self.store = ConversationStore()
        # The one that took the latest turn.
        self.agent: AnyAgent | None = None
        # The bytes that its store holds, while it is idle.
        self.size = 0
        # The session as our latest commit left it. If the next commit finds it otherwise, another
        # process has written, or the database has lost commits, and the store must be verified.
        self.last_state = 0
        self.is_unverified = False

    def dispose(self) -> None:
        self.store.clear()
        self.agent = None


def _state_of(session: SessionRecord | None) -> int:
    return hash((session.updated_at, session.last_turn, session.revision)) if session else 0


class _TenantEntries(OrderedDict[SessionKey, None]):
    """One tenant's idle sessions, the least recently used first, and their bytes."""

    size = 0


class SessionCache:
    """The only code that changes a `ConversationStore`, and only with what storage has committed.

    Entries with open turns are kept apart, so an eviction never has to look past them.
    """

    def __init__(self, reads: ReadLane, commits: GroupCommit, limits: Limits) -> None:
        self._reads = reads
        self._capacity = limits.max_sessions
        self._max_bytes = limits.max_cache_bytes
        self._idle: OrderedDict[SessionKey, SessionEntry] = OrderedDict()
        self._idle_of: dict[str, _TenantEntries] = {}
        self.busy: dict[SessionKey, SessionEntry] = {}
        self.idle_bytes = self.peak = self.loads = self.evictions = 0
        commits.subscribe(self._apply_commit)

    def __len__(self) -> int:
        return len(self._idle) + len(self.busy)

    def __contains__(self, key: SessionKey) -> bool:
        return key in self.busy or key in self._idle

    def touch(self, key: SessionKey) -> None:
        if key in self._idle:
            self._idle.move_to_end(key)
            self._idle_of[key.tenant].move_to_end(key)

    def has_room(self, key: SessionKey) -> bool:
        return key in self.busy or len(self.busy) < self._capacity

    def acquire(self, key: SessionKey) -> None:
        """Keep the session in memory until `release`. Raise if there is no room for it."""
        entry = self.busy.get(key) or self._take_idle(key)
        if entry is None:
            if len(self) >= self._capacity:
                if not self._idle:
                    raise OverloadedError(
                        f"All {self._capacity} sessions in memory have open turns. "
                        "Try again shortly, or raise Limits.max_sessions."
                    )
                self._evict(next(iter(self._idle)))
            entry = SessionEntry(key)
        self.busy[key] = entry
        self.peak = max(self.peak, len(self))

    def release(self, key: SessionKey) -> None:
        entry = self._idle[key] = self.busy.pop(key)
        entry.size = entry.store.pack()
        if entry.size * _LARGEST_PART > self._max_bytes:
            entry.store.clear()
            entry.size = 0
        if (own := self._idle_of.get(key.tenant)) is None:
            own = self._idle_of[key.tenant] = _TenantEntries()
        own[key] = None
        own.size += entry.size
        self.idle_bytes += entry.size
        while self.idle_bytes > self._max_bytes:
            # A tenant that holds more than an equal share makes room from its own sessions.
            is_over_share = own.size * len(self._idle_of) > self._max_bytes
            self._evict(next(iter(own if is_over_share else self._idle)))

    async def load(self, session: SessionRecord, last: int, agent: AnyAgent, reach: int) -> Tail:
        """Return the history up to turn `last`. Only a session's running turn calls this."""
        entry = self.busy[session.key]
        entry.agent = agent
        reader = self._reads.of(session.key)
        known, was_verified = entry.store.snapshot().valid_for(session), False
        if entry.is_unverified:
            known, was_verified = await verify_tail(reader, known, last, reach)
        tail, was_read = await extend_tail(reader, known, last, reach)
        if not tail.marks.are_those_of(session):
            tail = tail._replace(marks=await reader.marks(session.id))
        elif tail.marks.cut != session.cut:
            tail = tail._replace(marks=tail.marks._replace(cut=session.cut))
        # The session may have been deleted during the read, which would have stopped the run.
        await checkpoint_if_cancelled()
        self.loads += was_read or was_verified
        entry.store.replace(tail)
        entry.is_unverified = False
        return tail

    def clear(self) -> None:
        for key in list(self._idle):
            self._discard(key)

    def _apply_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if (entry := self.busy.get(write.key) or self._idle.get(write.key)) is None:
            return
        if outcome.session is None:
            entry.store.clear()
            self._discard(write.key)
            return
        entry.is_unverified |= _state_of(outcome.session_before) != entry.last_state
        entry.last_state = _state_of(outcome.session)
        if isinstance(write, RunEnded) and (turn := outcome.result) and write.transcript:
            messages, landmark = write.transcript, None
            if write.message is not None:
                messages = (*messages, write.message)
                landmark = Landmark.of(turn.number, turn.size - 1, write.at, write.message)
            entry.store.add(outcome.session, PastTurn.of(turn, messages, write.kept), landmark)

    def _take_idle(self, key: SessionKey) -> SessionEntry | None:
        if (entry := self._idle.pop(key, None)) is not None:
            own = self._idle_of[key.tenant]
            del own[key]
            own.size -= entry.size
            self.idle_bytes -= entry.size
            if not own:
                del self._idle_of[key.tenant]
        return entry

    def _discard(self, key: SessionKey) -> None:
        if entry := self._take_idle(key):
            entry.dispose()

    def _evict(self, key: SessionKey) -> None:
        self._discard(key)
        self.evictions += 1
