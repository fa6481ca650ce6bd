"""The searchable copy of one session, or of one scope's sessions.

Storage is the record, and nobody tells an index about new messages. Instead each search first calls
`catch_up` with the sessions' current rows, and the index reads whatever has changed.

Every passage has a rowid, which names it in `passages`, `words` and `vectors`. Each session has its
own range of rowids and fills it in order, with no gaps. So neighbouring passages have consecutive
rowids, and the passages of two sessions are never neighbours. Turns before a session's head never
change, so catching up drops and rereads only the end of its range. The exception is a new refusal,
which can withhold earlier turns: then the whole session is read again.

Vectors are computed in the background and arrive later than their passages. `load_vectors` fetches
the missing ones whenever the session's `VectorMark` in storage has moved.

Hold `lock` for a whole search. `words` and `vectors` block, so use them only through `run`.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import anyio

from runtime.memory.recall import Passage
from runtime.recall.passages import passages_of
from runtime.recall.threads import TenantThreads
from runtime.recall.words import WordIndex
from runtime.storage.base import DamagedError, Reader
from runtime.values.embeddings import VectorMark, digest
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord, StoredTurn

if TYPE_CHECKING:
    from runtime.recall.vectors import VectorIndex

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PAGE = 500
# The rowids of one session's passages begin at a multiple of this.
_ROWIDS_PER_SESSION = 1 << 32
# An index costs about as much as this many passages before it holds any.
_EMPTY_WEIGHT = 100
_PASSAGE_BYTES = 600


@dataclass(slots=True)
class _IndexedSession:
    first_rowid: int
    key: SessionKey
    # The row as last read. It is None if the session could change and leave its row the same.
    session: SessionRecord | None = None
    # Earlier turns had ended and had a successor when they were read, so they never change.
    read_from: int = 1
    size: int = 0
    # These rowids have no vector, and storage had none for them either when its mark was `mark`.
    no_vector: set[int] = field(default_factory=set)
    mark: VectorMark | None = None


class Index:
    """`users` and `used_at` are kept by the cache that lends it out."""

    def __init__(self, storage: Reader, threads: TenantThreads) -> None:
        self.lock = anyio.Lock()
        self.users = 0
        self.used_at = 0.0
        passages: dict[int, Passage] = {}
        self.passages = passages
        self.words = WordIndex(lambda rowid: passages[rowid].text)
        self.vectors: VectorIndex | None = None
        self._model: int | None = None
        self._storage = storage
        self._threads = threads
        # A native asyncio cancellation can leave a thread running, and `close` must wait for it.
        self._thread_lock = threading.Lock()
        self._sessions: dict[int, _IndexedSession] = {}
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

        return await self._threads.run(run_locked)

    async def catch_up(self, sessions: Sequence[SessionRecord]) -> None:
        """Make the index hold exactly these sessions, as they are now."""
        for gone in self._sessions.keys() - {session.id for session in sessions}:
            await self._drop_from(self._sessions[gone], 1)
            del self._sessions[gone]
        for session in sessions:
            if session.id not in self._sessions:
                self._sessions[session.id] = _IndexedSession(next(self._first_rowids), session.key)
            if (indexed := self._sessions[session.id]).session != session:
                with suppress(DamagedError):  # The scope's other sessions can still be searched.
                    await self._read(indexed, session)

    async def _read(self, indexed: _IndexedSession, session: SessionRecord) -> None:
        indexed.session = indexed.mark = None
        turns = await self._turns(session, indexed.read_from)
        if indexed.read_from > 1 and any(turn.record.refused for turn in turns):
            # A refusal can withhold turns before it.
            indexed.read_from = 1
            turns = await self._turns(session, 1)
        await self._drop_from(indexed, indexed.read_from)
        found = await self.run(passages_of, session.id, turns)
        # Add a page at a time, so that a long session does not keep a thread from others.
        for start in range(0, len(found), _PAGE):
            page = dict(enumerate(found[start : start + _PAGE], indexed.first_rowid + indexed.size))
            await self.run(self.words.add, [(rowid, each.text) for rowid, each in page.items()])
            self.passages |= page
            indexed.size += len(page)
            if self.vectors is not None:
                indexed.no_vector.update(page)
        indexed.read_from = session.head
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
        lacking = [
            session_id for session_id, indexed in self._sessions.items() if indexed.no_vector
        ]
        for start in range(0, len(lacking), _PAGE):
            marks = await self._storage.vector_marks(page := lacking[start : start + _PAGE])
            for session_id in page:
                indexed, mark = self._sessions[session_id], marks.get(session_id)
                if mark is None or mark.model != model:
                    not_embedded.append(indexed.key)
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
