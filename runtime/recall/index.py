"""The searchable copy of one session, or of one scope's sessions."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import anyio

from runtime.memory.recall import Passage
from runtime.recall.passages import passages_of
from runtime.recall.threads import Share
from runtime.recall.words import WordIndex
from runtime.storage.base import Storage
from runtime.values.embeddings import VectorMark, digest
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord, StoredTurn

if TYPE_CHECKING:
    from runtime.recall.vectors import VectorIndex

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PAGE = 500
# The places of one session's passages begin at a multiple of this.
_SHELF = 1 << 32
# An index costs about as much as this many passages before it holds any.
_EMPTY_WEIGHT = 100
_PASSAGE_BYTES = 600


@dataclass(slots=True)
class _Shelf:
    base: int
    key: SessionKey
    # The state that it holds, if an equal record would prove that nothing has changed.
    session: SessionRecord | None = None
    # Earlier turns had ended and had a successor when they were read, so they never change.
    read_from: int = 1
    size: int = 0
    # The places that lack a vector, and the mark at which storage lacked them too.
    bare: set[int] = field(default_factory=set)
    mark: VectorMark | None = None


class Index:
    """Storage is the record: each search first catches up with it. Hold `lock` to use it."""

    def __init__(self, storage: Storage, threads: Share) -> None:
        self.lock = anyio.Lock()
        self.users = 0
        self.used_at = 0.0
        self.passages: dict[int, Passage] = {}
        self.words = WordIndex()
        self.vectors: VectorIndex | None = None
        self._model: int | None = None
        self._storage = storage
        self._threads = threads
        # A native asyncio cancellation leaves a thread at work, which `close` must not undercut.
        self._busy = threading.Lock()
        self._shelves: dict[int, _Shelf] = {}
        self._bases = count(_SHELF, _SHELF)

    @property
    def weight(self) -> int:
        """Its memory, in passages."""
        vectors = self.vectors.bytes // _PASSAGE_BYTES if self.vectors else 0
        return _EMPTY_WEIGHT + len(self.passages) + vectors

    async def run(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """On a thread, where `words` and `vectors` may be used."""

        def alone() -> T:
            with self._busy:
                return work(*args)

        return await self._threads.run(alone)

    async def catch_up(self, sessions: Sequence[SessionRecord]) -> None:
        """Hold exactly these sessions, as they are now."""
        for gone in self._shelves.keys() - {session.id for session in sessions}:
            await self._drop_from(self._shelves[gone], 1)
            del self._shelves[gone]
        for session in sessions:
            if session.id not in self._shelves:
                self._shelves[session.id] = _Shelf(next(self._bases), session.key)
            if (shelf := self._shelves[session.id]).session != session:
                await self._read(shelf, session)

    async def _read(self, shelf: _Shelf, session: SessionRecord) -> None:
        shelf.session = shelf.mark = None
        turns = await self._turns(session, shelf.read_from)
        if shelf.read_from > 1 and any(turn.record.refused for turn in turns):
            # A refusal can withhold turns before it.
            shelf.read_from = 1
            turns = await self._turns(session, 1)
        await self._drop_from(shelf, shelf.read_from)
        found = await self.run(passages_of, session.id, turns)
        # In pages, so that a long session does not keep a thread from others.
        for start in range(0, len(found), _PAGE):
            page = dict(enumerate(found[start : start + _PAGE], shelf.base + shelf.size))
            await self.run(self.words.add, [(place, each.text) for place, each in page.items()])
            self.passages |= page
            shelf.size += len(page)
            if self.vectors is not None:
                shelf.bare.update(page)
        shelf.read_from = session.head
        # The last turn can end and leave the record as it was, if its process's clock is behind.
        if not any(turn.record.claim for turn in turns):
            shelf.session = session

    async def _turns(self, session: SessionRecord, first: int) -> list[StoredTurn]:
        turns: list[StoredTurn] = []
        for start in range(first, session.last_turn + 1, _PAGE):
            last = min(start + _PAGE - 1, session.last_turn)
            turns += await self._storage.turns(session.id, start, last)
        return turns

    async def _drop_from(self, shelf: _Shelf, turn: int) -> None:
        while texts := {place: self.passages[place].text for place in self._last_page(shelf, turn)}:
            await self.run(self._remove, texts)
            shelf.size -= len(texts)
            shelf.bare.difference_update(texts)
            for place in texts:
                del self.passages[place]

    def _last_page(self, shelf: _Shelf, turn: int) -> range:
        start = end = shelf.base + shelf.size
        while start > max(shelf.base, end - _PAGE) and self.passages[start - 1].turn >= turn:
            start -= 1
        return range(start, end)

    def _remove(self, texts: dict[int, str]) -> None:
        if self.vectors is not None:
            self.vectors.remove(texts)
        self.words.remove(texts.items())

    async def load_vectors(self, model: int) -> list[SessionKey]:
        """Take what storage has for the passages held. Return the sessions new to `model`."""
        if model != self._model:
            await self.run(self._start_afresh, model)
        unseen = []
        lacking = [session_id for session_id, shelf in self._shelves.items() if shelf.bare]
        for start in range(0, len(lacking), _PAGE):
            marks = await self._storage.vector_marks(page := lacking[start : start + _PAGE])
            for session_id in page:
                shelf, mark = self._shelves[session_id], marks.get(session_id)
                if mark is None or mark.model != model:
                    unseen.append(shelf.key)
                elif mark != shelf.mark:
                    await self._fill(shelf, session_id, mark)
        return unseen

    def _start_afresh(self, model: int) -> None:
        from runtime.recall.vectors import VectorIndex  # It needs an extra.

        old, self.vectors, self._model = self.vectors, VectorIndex(), model
        if old is not None:
            old.close()
        for shelf in self._shelves.values():
            shelf.bare, shelf.mark = set(range(shelf.base, shelf.base + shelf.size)), None

    async def _fill(self, shelf: _Shelf, session_id: int, mark: VectorMark) -> None:
        assert self.vectors is not None
        bare = sorted(shelf.bare)
        for start in range(0, len(bare), _PAGE):
            if not mark.state and self.passages[bare[start]].turn >= mark.next_turn:
                break
            digests = {at: digest(self.passages[at].text) for at in bare[start : start + _PAGE]}
            stored = await self._storage.vectors(session_id, mark.model, [*{*digests.values()}])
            found = {place: stored[each] for place, each in digests.items() if each in stored}
            await self.run(self.vectors.add, found.items())
            shelf.bare.difference_update(found)
        shelf.mark = mark

    def close(self) -> None:
        with self._busy:
            self.words.close()
            if self.vectors is not None:
                self.vectors.close()
