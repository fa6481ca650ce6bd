"""The searchable copy of one session, or of one scope's sessions.

Storage is the record, and nobody tells an index about new messages. Instead each search first calls
`catch_up`, which asks `listing` for the sessions that have changed and reads their new turns.

Every passage has a rowid, which names it in `passages`, `words` and `vectors`. Each session has its
own range of rowids and fills it in order, with no gaps. So neighbouring passages have consecutive
rowids, and the passages of two sessions are never neighbours. Turns before a session's head never
change, so catching up drops and rereads only the end of its range. There are three exceptions, and
after any the whole session is read again. Earlier turns can be replaced, or withheld by a new
refusal. And a failover can lose turns, which shows in the last turn before the head no longer being
the same.

Vectors are computed in the background and arrive later than their passages. `load_vectors` fetches
the missing ones whenever the session's `VectorMark` in storage has moved.

Hold `lock` for a whole search. `words` and `vectors` block, so use them only through `run`.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import anyio

from runtime.memory.recall import Passage
from runtime.recall.listing import Listing, Reach, Rows
from runtime.recall.passages import passages_of
from runtime.recall.shares import TenantShare
from runtime.recall.words import WordIndex
from runtime.storage.base import DamagedError
from runtime.storage.fair_reads import TenantReader
from runtime.values.embeddings import VectorMark, digest
from runtime.values.keys import SessionKey
from runtime.values.messages import TurnStatus
from runtime.values.records import Landmark, SessionRecord, StoredTurn
from runtime.values.replaced import NONE_REPLACED, Replaced

if TYPE_CHECKING:
    from runtime.recall.vectors import VectorIndex

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PAGE = 500
# Reading more turns than this takes one of the places for large builds.
LARGE_BUILD = 500
# The rowids of one session's passages begin at a multiple of this.
_ROWIDS_PER_SESSION = 1 << 32
# An index costs about as much as this many passages before it holds any.
_EMPTY_WEIGHT = 100
_PASSAGE_BYTES = 600


@dataclass(slots=True)
class _IndexedSession:
    first_rowid: int
    id: int
    # The row as last read. It is None if the session could change and leave its row the same.
    session: SessionRecord | None = None
    # Earlier turns had ended and had a successor when they were read, so they never change.
    read_from: int = 1
    # How the turn before `read_from` ended.
    ending: tuple[TurnStatus, Landmark] | None = None
    # Those of the earlier turns that were replaced, and so have no passages.
    replaced: Replaced = NONE_REPLACED
    size: int = 0
    # These rowids have no vector, and storage had none for them either when its mark was `mark`.
    no_vector: set[int] = field(default_factory=set)
    mark: VectorMark | None = None


def _ending(turn: StoredTurn) -> tuple[TurnStatus, Landmark] | None:
    messages = turn.messages
    return (turn.record.status, Landmark.of_row(messages[-1])) if messages else None


class Index:
    """`users` and `used_at` are kept by the cache that lends it out."""

    def __init__(self, reach: Reach, storage: TenantReader, share: TenantShare) -> None:
        self.listing = Listing(storage, reach)
        self.keys: dict[int, SessionKey] = {}
        self.lock = anyio.Lock()
        self.users = 0
        self.used_at = 0.0
        passages: dict[int, Passage] = {}
        self.passages = passages
        self.words = WordIndex(lambda rowid: passages[rowid].text)
        self.vectors: VectorIndex | None = None
        self._model: int | None = None
        self._storage = storage
        self._share = share
        # A native asyncio cancellation can leave a thread running, and `close` must wait for it.
        self._thread_lock = threading.Lock()
        self._sessions: dict[SessionKey, _IndexedSession] = {}
        # The sessions that await `drop_deleted`, and the passages that they had.
        self.deleted: set[SessionKey] = set()
        self.deleted_passages = 0
        self._first_rowids = count(_ROWIDS_PER_SESSION, _ROWIDS_PER_SESSION)

    @property
    def weight(self) -> int:
        """The memory that it uses, as a number of passages."""
        vectors = self.vectors.bytes // _PASSAGE_BYTES if self.vectors else 0
        return _EMPTY_WEIGHT + len(self.passages) + vectors

    async def run(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Call `work` on a thread, where it may use `words` and `vectors`."""

        def run_locked() -> T:
            with self._thread_lock:
                return work(*args)

        return await self._share.run(run_locked)

    def note_deletion(self, key: SessionKey) -> None:
        """It needs no lock. Follow it with `drop_deleted`."""
        if key not in self.deleted:
            self.deleted.add(key)
            self.deleted_passages += self._sessions[key].size if key in self._sessions else 0

    async def drop_deleted(self) -> None:
        while self.deleted:
            await self._drop(key := next(iter(self.deleted)))
            self.deleted.remove(key)
            # What was dropped may have been a new session of the same name.
            self.listing.note_write(key)
        self.deleted_passages = 0

    async def catch_up(self) -> None:
        """Make the index hold the sessions of its reach, as they are now."""
        try:
            await self.drop_deleted()
            changed = await self._sort_out(await self.listing.refresh())
            unread = sum(
                each.last_turn - self._sessions[each.key].read_from + 1 for each in changed
            )
            async with self._share.large_build() if unread > LARGE_BUILD else nullcontext():
                for session in changed:
                    with suppress(
                        DamagedError
                    ):  # The scope's other sessions can still be searched.
                        await self._read(self._sessions[session.key], session)
        except BaseException:
            self.listing.distrust()
            raise

    async def _sort_out(self, rows: Rows) -> list[SessionRecord]:
        """Drop the sessions that are gone, add the new ones empty, and return those to read."""
        changed = []
        for key, session in rows.items():
            indexed = self._sessions.get(key)
            if indexed and (session is None or session.id != indexed.id):
                await self._drop(key)
            if session and (indexed is None or indexed.session != session):
                changed.append(session)
        # Among too many matches, those with the highest rowids are scored. Let them be the latest.
        changed.sort(key=lambda session: session.updated_at)
        for session in changed:
            if session.key not in self._sessions:
                self._sessions[session.key] = _IndexedSession(next(self._first_rowids), session.id)
                self.keys[session.id] = session.key
        return changed

    async def _drop(self, key: SessionKey) -> None:
        if indexed := self._sessions.get(key):
            indexed.session, indexed.read_from = None, 1
            await self._drop_from(indexed, 1)
            del self._sessions[key], self.keys[indexed.id]

    async def _new_turns(
        self, indexed: _IndexedSession, session: SessionRecord
    ) -> list[StoredTurn]:
        """Read from `read_from` on, after setting it back if the earlier turns cannot be kept."""
        replaced = session.replaced.through(indexed.read_from - 1)
        if 1 < indexed.read_from <= session.head and replaced == indexed.replaced:
            turns = await self._turns(session, indexed.read_from - 1)
            is_same = bool(turns) and _ending(turns[0]) == indexed.ending
            if is_same and not any(turn.record.refused for turn in turns[1:]):
                return turns[1:]
        indexed.read_from = 1
        return await self._turns(session, 1)

    async def _read(self, indexed: _IndexedSession, session: SessionRecord) -> None:
        indexed.session = indexed.mark = None
        turns = await self._new_turns(indexed, session)
        await self._drop_from(indexed, indexed.read_from)
        live = [turn for turn in turns if not session.replaced.by(turn.record.number)]
        found = await self.run(passages_of, session.id, live)
        # Add a page at a time, so that a long session does not keep a thread from others.
        for start in range(0, len(found), _PAGE):
            page = dict(enumerate(found[start : start + _PAGE], indexed.first_rowid + indexed.size))
            await self.run(self.words.add, [(rowid, each.text) for rowid, each in page.items()])
            self.passages |= page
            indexed.size += len(page)
            if self.vectors is not None:
                indexed.no_vector.update(page)
        if settled := turns[: max(session.head - indexed.read_from, 0)]:
            indexed.read_from, indexed.ending = settled[-1].record.number + 1, _ending(settled[-1])
            indexed.replaced = session.replaced.through(indexed.read_from - 1)
        # The last turn can end and leave the record as it was, if its process's clock is behind.
        if not any(turn.record.status.is_open for turn in turns):
            indexed.session = session

    async def _turns(self, session: SessionRecord, first: int) -> list[StoredTurn]:
        turns: list[StoredTurn] = []
        for start in range(first, session.last_turn + 1, _PAGE):
            last = min(start + _PAGE - 1, session.last_turn)
            turns += await self._storage.turns(session.id, start, last)
        return turns

    async def _drop_from(self, indexed: _IndexedSession, turn: int) -> None:
        while texts := {
            rowid: self.passages[rowid].text for rowid in self._last_page(indexed, turn)
        }:
            await self.run(self._remove, texts)
            indexed.size -= len(texts)
            indexed.no_vector.difference_update(texts)
            for rowid in texts:
                del self.passages[rowid]

    def _last_page(self, indexed: _IndexedSession, turn: int) -> range:
        start = end = indexed.first_rowid + indexed.size
        while (
            start > max(indexed.first_rowid, end - _PAGE) and self.passages[start - 1].turn >= turn
        ):
            start -= 1
        return range(start, end)

    def _remove(self, texts: dict[int, str]) -> None:
        if self.vectors is not None:
            self.vectors.remove(texts)
        self.words.remove(texts.items())

    async def load_vectors(self, model: int) -> list[SessionKey]:
        """Load the missing vectors. Return the sessions that `model` has not begun to embed."""
        if model != self._model:
            await self.run(self._reset_vectors, model)
        not_embedded = []
        lacking = [indexed.id for indexed in self._sessions.values() if indexed.no_vector]
        for start in range(0, len(lacking), _PAGE):
            marks = await self._storage.vector_marks(page := lacking[start : start + _PAGE])
            for session_id in page:
                key, mark = self.keys[session_id], marks.get(session_id)
                indexed = self._sessions[key]
                if mark is None or mark.model != model:
                    not_embedded.append(key)
                elif mark != indexed.mark:
                    await self._load_session_vectors(indexed, session_id, mark)
        return not_embedded

    def _reset_vectors(self, model: int) -> None:
        from runtime.recall.vectors import VectorIndex  # This import needs an optional extra.

        old, self.vectors, self._model = self.vectors, VectorIndex(), model
        if old is not None:
            old.close()
        for indexed in self._sessions.values():
            indexed.no_vector = set(range(indexed.first_rowid, indexed.first_rowid + indexed.size))
            indexed.mark = None

    async def _load_session_vectors(
        self, indexed: _IndexedSession, session_id: int, mark: VectorMark
    ) -> None:
        assert self.vectors is not None
        no_vector = sorted(indexed.no_vector)
        for start in range(0, len(no_vector), _PAGE):
            if not mark.state and self.passages[no_vector[start]].turn >= mark.next_turn:
                break
            digests = {
                rowid: digest(self.passages[rowid].text)
                for rowid in no_vector[start : start + _PAGE]
            }
            stored = await self._storage.vectors(session_id, mark.model, [*{*digests.values()}])
            found = {rowid: stored[each] for rowid, each in digests.items() if each in stored}
            await self.run(self.vectors.add, found.items())
            indexed.no_vector.difference_update(found)
        indexed.mark = mark

    def close(self) -> None:
        with self._thread_lock:
            self.words.close()
            if self.vectors is not None:
                self.vectors.close()
