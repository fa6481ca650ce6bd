"""`memory://`: storage for tests. It keeps nothing once the runtime closes."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, islice
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from runtime.storage.base import (
    DEFAULT_SILENCE,
    FORMAT_VERSION,
    Beat,
    Scan,
    Storage,
    Write,
    WriteOutcome,
    apply_all,
)
from runtime.storage.charges import ChargePage, ChargeRange, ChargeRow, Spent
from runtime.storage.encoding import path_range, to_path
from runtime.storage.faults import raises_only_storage_errors
from runtime.storage.in_memory_charges import MemoryCharges
from runtime.storage.ledger import Ledger, SummaryKind
from runtime.storage.news import NEWS_PER_READ, PRESENCE, News, news_of, scope_path
from runtime.values.embeddings import VectorMark
from runtime.values.keys import SessionKey
from runtime.values.records import Claim, Marks, SessionRecord, StoredTurn, Summary, Unclaimed


@dataclass(slots=True)
class _StoredSession:
    record: SessionRecord
    turns: list[StoredTurn] = field(default_factory=list)
    requests: dict[str, int] = field(default_factory=dict)
    summaries: dict[SummaryKind, Summary | None] = field(default_factory=dict)
    vectors: dict[tuple[int, int], bytes] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    vector_mark: VectorMark | None = None

    def tail(self) -> list[StoredTurn]:
        return self.turns[max(self.record.head - 1, 0) :]


class _UnclaimedIndex:
    """The entries by path, with sorted lists so that a read is a binary search."""

    def __init__(self) -> None:
        self._entries: dict[str, Unclaimed] = {}
        self._by_queue: list[tuple[str, str]] = []
        self._by_wake: list[tuple[int, str]] = []

    def add(self, entry: Unclaimed) -> None:
        path = to_path(entry.key)
        self._entries[path] = entry
        insort(self._by_queue, (entry.queue, path))
        if entry.wake_at is not None:
            insort(self._by_wake, (entry.wake_at, path))

    def remove(self, entry: Unclaimed) -> None:
        path = to_path(entry.key)
        del self._entries[path]
        del self._by_queue[bisect_left(self._by_queue, (entry.queue, path))]
        if entry.wake_at is not None:
            del self._by_wake[bisect_left(self._by_wake, (entry.wake_at, path))]

    def in_range(self, queue: str, low: str, high: str | None, limit: int) -> list[Unclaimed]:
        start = bisect_left(self._by_queue, (queue, low))
        return [
            self._entries[path]
            for name, path in self._by_queue[start : start + limit]
            if name == queue and (high is None or path < high)
        ]

    def overdue(self, now: int, limit: int) -> list[Unclaimed]:
        return [self._entries[path] for wake_at, path in self._by_wake[:limit] if wake_at <= now]


class _SessionIndex:
    """The sessions in order of key, and those of each scope in order of activity."""

    def __init__(self) -> None:
        self._by_path: list[tuple[str, SessionKey]] = []
        self._by_time: dict[tuple[str, str, str], list[tuple[int, SessionKey]]] = {}

    def replace(self, old: SessionRecord | None, new: SessionRecord | None) -> None:
        """Follow a change to one session. None stands for no session."""
        session = old or new
        if session is None or (old and new and old.updated_at == new.updated_at):
            return
        key = session.key
        recent = self._by_time.setdefault(scope := (key.tenant, key.user, key.source), [])
        if old:
            del recent[bisect_left(recent, (-old.updated_at, key))]
        else:
            insort(self._by_path, (to_path(key), key))
        if new:
            insort(recent, (-new.updated_at, key))
        else:
            del self._by_path[bisect_left(self._by_path, (to_path(key),))]
        if not recent:
            del self._by_time[scope]

    def in_range(self, low: str, high: str | None) -> Iterator[SessionKey]:
        paths = self._by_path
        end = len(paths) if high is None else bisect_left(paths, (high,))
        return (paths[at][1] for at in range(bisect_left(paths, (low,)), end))

    def recent(self, scope: tuple[str, str, str], limit: int, offset: int) -> list[SessionKey]:
        return [key for _, key in self._by_time.get(scope, [])[offset : offset + limit]]


@raises_only_storage_errors
class MemoryStorage(Storage):
    """Its clock is the event loop's, so heartbeats follow a virtual clock too."""

    def __init__(self) -> None:
        self._by_key: dict[SessionKey, _StoredSession] = {}
        self._by_id: dict[int, _StoredSession] = {}
        self._claims: dict[SessionKey, list[Claim]] = {}
        self._unclaimed = _UnclaimedIndex()
        self._sessions = _SessionIndex()
        # For each session that has reminders, when each of its queues is next due.
        self._reminders: dict[SessionKey, dict[str, int]] = {}
        self._charges = MemoryCharges()
        # For each process, the time after which it may be forgotten.
        self._alive_until: dict[int, float] = {}
        self._silences: dict[int, float] = {}
        self._notices: dict[int, set[SessionKey]] = {}
        self._watchers: dict[str, set[int]] = {}
        self._news: dict[int, list[News]] = {}
        self._leases: dict[str, int] = {}
        self._ticks: dict[str, float] = {}

    def __repr__(self) -> str:
        return "<memory:// storage, which keeps nothing>"

    async def commit(self, process: int, writes: Sequence[Write[Any]]) -> list[WriteOutcome]:
        await checkpoint()
        ledgers = {write.key: self._load(write.key) for write in writes}
        for write in writes:
            stored = self._by_key.get(write.key)
            if stored and write.wanted in stored.requests:
                number = stored.requests[write.wanted]
                ledger, record = ledgers[write.key], stored.turns[number - 1].record
                ledger.turns[number] = ledger.loaded_turns[number] = record
        outcomes = apply_all(ledgers, writes)
        for ledger in ledgers.values():
            self._save(ledger)
            for other in ledger.to_notify(process):
                self._notices.setdefault(other, set()).add(ledger.key)
            if self._watchers:
                self._leave_news(ledger)
        return outcomes

    def _leave_news(self, ledger: Ledger) -> None:
        paths = to_path(ledger.key), scope_path(ledger.key)
        for process in {each for path in paths for each in self._watchers.get(path, ())}:
            news = self._news.setdefault(process, [])
            news += (News(ledger.key, kind) for kind in news_of(ledger))

    def _load(self, key: SessionKey) -> Ledger:
        stored = self._by_key.get(key)
        if stored is None:
            return Ledger(key, None, ())
        return Ledger(key, stored.record, (turn.record for turn in stored.tail()))

    def _save(self, ledger: Ledger) -> None:
        if ledger.counts:
            self._charges.add(ledger.counts)
        self._claims.pop(ledger.key, None)
        removed, added = ledger.unclaimed_change()
        if removed:
            self._unclaimed.remove(removed)
        if added:
            self._unclaimed.add(added)
        if entries := ledger.reminder_change():
            self._reminders[ledger.key] = entries
        elif entries is not None:
            self._reminders.pop(ledger.key, None)
        self._sessions.replace(ledger.loaded, ledger.session)
        if ledger.dropped:
            del self._by_key[ledger.key], self._by_id[ledger.dropped.id]
        if ledger.session is None:
            return
        if ledger.is_new:
            self._by_key[ledger.key] = self._by_id[ledger.session.id] = _StoredSession(
                ledger.session
            )
        stored = self._by_key[ledger.key]
        stored.record = ledger.session
        stored.summaries |= ledger.summaries
        stored.blobs |= ledger.new_blobs
        for mark, vectors, afresh in ledger.vectors:
            if afresh:
                stored.vectors.clear()
            stored.vectors |= {(mark.model, at): vectors[at] for at in vectors}
            stored.vector_mark = mark
        for number in sorted(ledger.changed):
            record = ledger.turns[number]
            if ledger.is_new_turn(number):
                stored.turns.append(StoredTurn(record, ()))
            else:
                stored.turns[number - 1] = StoredTurn(record, stored.turns[number - 1].rows)
            if record.request_id is not None:
                stored.requests[record.request_id] = number
        for number, new_rows in groupby(ledger.new_rows, lambda row: row.turn):
            record, rows = stored.turns[number - 1]
            stored.turns[number - 1] = StoredTurn(record, (*rows, *new_rows))
        if claims := [turn.claim for turn in ledger.turns.values() if turn.claim]:
            self._claims[ledger.key] = claims

    async def session(self, key: SessionKey) -> SessionRecord | None:
        await checkpoint()
        stored = self._by_key.get(key)
        return stored.record if stored else None

    async def turns(
        self, session_id: int, first: int, last: int, from_row: int = 0
    ) -> list[StoredTurn]:
        await checkpoint()
        stored = self._by_id.get(session_id)
        found = stored.turns[max(first - 1, 0) : last] if stored else []
        return [StoredTurn(record, rows[from_row:]) for record, rows in found]

    async def marks(self, session_id: int) -> Marks:
        await checkpoint()
        stored = self._by_id.get(session_id)
        return (
            Marks(stored.record.cut, *map(stored.summaries.get, SummaryKind)) if stored else Marks()
        )

    async def blob(self, session_id: int, blob_id: str) -> bytes | None:
        await checkpoint()
        stored = self._by_id.get(session_id)
        return stored.blobs.get(blob_id) if stored else None

    async def vectors(
        self, session_id: int, model: int, digests: Sequence[int]
    ) -> dict[int, bytes]:
        await checkpoint()
        held = self._by_id[session_id].vectors if session_id in self._by_id else {}
        return {digest: held[model, digest] for digest in digests if (model, digest) in held}

    async def vector_marks(self, session_ids: Sequence[int]) -> dict[int, VectorMark]:
        await checkpoint()
        found = filter(None, map(self._by_id.get, session_ids))
        return {each.record.id: each.vector_mark for each in found if each.vector_mark}

    async def scan(self, scan: Scan) -> list[SessionRecord]:
        await checkpoint()
        keys = self._sessions.in_range(*path_range(scan.owner, scan.after, scan.after_tenant))
        found = filter(scan.matches, (self._by_key[key].record for key in keys))
        return list(islice(found, scan.limit))

    async def recent_sessions(
        self, scope: tuple[str, str, str], limit: int, offset: int
    ) -> list[SessionRecord]:
        await checkpoint()
        return [self._by_key[key].record for key in self._sessions.recent(scope, limit, offset)]

    async def charges(self, wanted: ChargeRange) -> ChargePage:
        await checkpoint()
        return self._charges.page(wanted)

    async def spent(self, process: int, wanted: ChargeRange) -> Spent:
        await checkpoint()
        return self._charges.spent(process, wanted)

    async def erase_charges(self, owner: tuple[str, ...], at: int) -> bool:
        await checkpoint()
        self._charges.erase(owner, at)
        return False

    async def restore_charges(self, rows: Sequence[ChargeRow]) -> None:
        await checkpoint()
        self._charges.restore(rows)

    async def beat(self, process: int, silence: float = DEFAULT_SILENCE) -> Beat:
        await checkpoint()
        now = anyio.current_time()
        self._alive_until[process] = now + silence
        self._silences[process] = silence
        self._silences = {each: self._silences[each] for each in self._alive_until}
        return Beat(now, FORMAT_VERSION, min(self._silences.values()), max(self._silences.values()))

    def _all_claims(self) -> list[tuple[SessionKey, Claim]]:
        return [(key, claim) for key, claims in self._claims.items() for claim in claims]

    async def claims_of(self, process: int) -> list[tuple[SessionKey, Claim]]:
        await checkpoint()
        return [(key, claim) for key, claim in self._all_claims() if claim.process == process]

    async def claims_of_silent(self, now: float) -> list[tuple[SessionKey, Claim]]:
        await checkpoint()
        self._alive_until = {each: end for each, end in self._alive_until.items() if end >= now}
        self._notices = {
            each: keys for each, keys in self._notices.items() if each in self._alive_until
        }
        for each in self._watchers.get(PRESENCE, set()) - self._alive_until.keys():
            self._unwatch(each, list(self._watchers))
        return [
            (key, each) for key, each in self._all_claims() if each.process not in self._alive_until
        ]

    async def unclaimed(
        self,
        queue: str,
        owner: tuple[str, ...] = (),
        after: SessionKey | None = None,
        after_tenant: str | None = None,
        limit: int = 100,
    ) -> list[Unclaimed]:
        await checkpoint()
        return self._unclaimed.in_range(queue, *path_range(owner, after, after_tenant), limit)

    async def overdue(self, now: int, limit: int) -> list[Unclaimed]:
        await checkpoint()
        return self._unclaimed.overdue(now, limit)

    async def due_reminders(self, queue: str, now: int, limit: int) -> list[tuple[int, SessionKey]]:
        await checkpoint()
        entries = ((own[queue], key) for key, own in self._reminders.items() if queue in own)
        places: defaultdict[str, Iterator[int]] = defaultdict(count)
        due = [(next(places[key.tenant]), at, key) for at, key in sorted(entries) if at <= now]
        return [(self._by_key[key].record.id, key) for _, _, key in sorted(due)[:limit]]

    async def take_notices(self, process: int) -> set[SessionKey]:
        await checkpoint()
        return self._notices.pop(process, set())

    async def watch(self, process: int, add: Sequence[str], remove: Sequence[str]) -> None:
        await checkpoint()
        self._unwatch(process, remove)
        for path in add:
            self._watchers.setdefault(path, set()).add(process)

    def _unwatch(self, process: int, paths: Sequence[str]) -> None:
        for path in self._watchers.keys() & paths:
            self._watchers[path].discard(process)
            if not self._watchers[path]:
                del self._watchers[path]
        if PRESENCE in paths:
            self._news.pop(process, None)

    async def take_news(self, process: int) -> list[News] | None:
        await checkpoint()
        if process not in self._watchers.get(PRESENCE, ()):
            return None
        news = self._news.get(process, [])
        self._news[process] = news[NEWS_PER_READ:]
        return news[:NEWS_PER_READ]

    async def retire(self, process: int) -> None:
        await checkpoint()
        self._alive_until.pop(process, None)
        self._notices.pop(process, None)
        self._unwatch(process, list(self._watchers))

    async def take_lease(self, name: str, process: int, tick: float | None = None) -> bool:
        await checkpoint()
        holder = self._leases.get(name, process)
        if holder != process and holder in self._alive_until:
            return False
        if tick is not None:
            if tick <= self._ticks.get(name, -math.inf):
                return False
            self._ticks[name] = tick
        self._leases[name] = process
        return True

    async def release_lease(self, name: str, process: int) -> None:
        await checkpoint()
        if self._leases.get(name) == process:
            del self._leases[name]

    async def last_tick(self, name: str) -> float | None:
        await checkpoint()
        return self._ticks.get(name)
