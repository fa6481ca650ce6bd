"""The searchable copy of one session, or of one scope's sessions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import anyio

from runtime.memory.recall import Passage
from runtime.recall.passages import passages_of
from runtime.recall.words import WordIndex
from runtime.storage.base import Storage
from runtime.values.records import SessionRecord, StoredTurn

_PAGE = 500
# The places of one session's passages begin at a multiple of this.
_SHELF = 1 << 32


@dataclass(slots=True)
class _Shelf:
    base: int
    session: SessionRecord | None = None
    # Earlier turns had ended and had a successor when they were read, so they never change.
    read_from: int = 1
    places: list[int] = field(default_factory=list)


class Index:
    """Storage is the record: each search first catches up with it. Hold `lock` to use it."""

    def __init__(self, storage: Storage, threads: anyio.CapacityLimiter) -> None:
        self.lock = anyio.Lock()
        self.users = 0
        self.passages: dict[int, Passage] = {}
        self._storage = storage
        self._threads = threads
        self._words = WordIndex()
        self._shelves: dict[int, _Shelf] = {}
        self._bases = count(_SHELF, _SHELF)

    async def catch_up(self, sessions: Sequence[SessionRecord]) -> None:
        """Hold exactly these sessions, as they are now."""
        for gone in self._shelves.keys() - {session.id for session in sessions}:
            await self._drop_from(self._shelves[gone], 1)
            del self._shelves[gone]
        for session in sessions:
            if session.id not in self._shelves:
                self._shelves[session.id] = _Shelf(next(self._bases))
            if (shelf := self._shelves[session.id]).session != session:
                await self._read(shelf, session)

    async def _read(self, shelf: _Shelf, session: SessionRecord) -> None:
        turns = await self._turns(session, shelf.read_from)
        if shelf.read_from > 1 and any(turn.record.refused for turn in turns):
            # A refusal can withhold turns before it.
            shelf.read_from = 1
            turns = await self._turns(session, 1)
        shelf.session = None
        await self._drop_from(shelf, shelf.read_from)
        found = await anyio.to_thread.run_sync(
            passages_of, session.id, turns, limiter=self._threads
        )
        # In pages, so that a long session does not keep the threads from other tenants.
        for start in range(0, len(found), _PAGE):
            page = dict(enumerate(found[start : start + _PAGE], shelf.base + len(shelf.places)))
            texts = [(place, passage.text) for place, passage in page.items()]
            await anyio.to_thread.run_sync(self._words.add, texts, limiter=self._threads)
            self.passages |= page
            shelf.places += page
        shelf.session, shelf.read_from = session, session.head

    async def _turns(self, session: SessionRecord, first: int) -> list[StoredTurn]:
        turns: list[StoredTurn] = []
        for start in range(first, session.last_turn + 1, _PAGE):
            last = min(start + _PAGE - 1, session.last_turn)
            turns += await self._storage.turns(session.id, start, last)
        return turns

    async def _drop_from(self, shelf: _Shelf, turn: int) -> None:
        texts = []
        while shelf.places and self.passages[shelf.places[-1]].turn >= turn:
            place = shelf.places.pop()
            texts.append((place, self.passages.pop(place).text))
        if texts:
            await anyio.to_thread.run_sync(self._words.remove, texts, limiter=self._threads)

    async def scores(self, question: str, wanted: Callable[[Passage], bool]) -> dict[int, float]:
        def search() -> dict[int, float]:
            scores = self._words.scores(question)
            return {place: each for place, each in scores.items() if wanted(self.passages[place])}

        return await anyio.to_thread.run_sync(search, limiter=self._threads)

    def close(self) -> None:
        self._words.close()
