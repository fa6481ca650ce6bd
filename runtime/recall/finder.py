"""Keeps the indexes that are in use, and runs searches on them."""

import contextvars
import heapq
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from runtime.memory.composer import Composer
from runtime.memory.recall import Found, Passage, Recall
from runtime.recall.index import Index
from runtime.recall.ranking import with_neighbours
from runtime.storage.base import Scan, Storage
from runtime.values.errors import ClosedError
from runtime.values.keys import SessionKey
from runtime.values.messages import Role
from runtime.values.records import SessionRecord, message_id, to_datetime

logger = logging.getLogger("runtime")

T = TypeVar("T")
# A session's key, or the three parts of a scope.
Reach = SessionKey | tuple[str, str, str]

THREADS = 2
# An index costs about as much as this many passages before it holds any.
_INDEX_WEIGHT = 100


@dataclass(frozen=True, slots=True)
class Hit:
    """A message that matches. Of a long one, `text` is the part that does."""

    conversation: str
    id: str
    turn: int
    role: Role
    text: str
    created_at: datetime
    score: float


@dataclass(frozen=True, slots=True)
class RecallStatistics:
    """`late` and `failed` count the turns that went on without recall."""

    passages: int
    searches: int
    late: int
    failed: int


def _scope_of(key: SessionKey) -> tuple[str, str, str]:
    return key.tenant, key.user, key.source


class Finder:
    def __init__(self, storage: Storage, tasks: TaskGroup, max_passages: int) -> None:
        self._storage = storage
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self._threads = anyio.CapacityLimiter(THREADS)
        self._indexes: OrderedDict[Reach, Index] = OrderedDict()
        self._max_passages = max_passages
        self._scopes: set[anyio.CancelScope] = set()
        self._searches = self._late = self._failed = 0

    async def recall(
        self, recall: Recall, key: SessionKey, question: str, composer: Composer, last_turn: int
    ) -> None:
        """Give `composer` the best of what its prompt lacks. It never raises."""
        first_shown, texts_shown = composer.shown(last_turn)

        async def find(index: Index, sessions: Sequence[SessionRecord]) -> list[Found]:
            own = next((session.id for session in sessions if session.key == key), None)

            def wanted(passage: Passage) -> bool:
                in_window = passage.session_id == own and passage.turn >= first_shown
                return not in_window and passage.text not in texts_shown

            return [
                Found(passage, score, is_neighbour)
                for place, score, is_neighbour in with_neighbours(
                    await index.scores(question, wanted)
                )
                if (passage := index.passages.get(place)) and wanted(passage)
            ]

        try:
            with anyio.move_on_after(recall.timeout):
                ranked = await self._run(key if recall.reach == "session" else _scope_of(key), find)
                composer.offer(ranked, recall.max_chars)
                return
            self._late += 1
        except Exception as error:
            self._failed += 1
            logger.warning("Recall failed in %r: %r", key, error)

    async def search(self, reach: Reach, query: str, limit: int) -> list[Hit]:
        async def find(index: Index, sessions: Sequence[SessionRecord]) -> list[Hit]:
            names = {session.id: session.key.conversation for session in sessions}
            best: dict[tuple[int, int, int], tuple[float, int, Passage]] = {}
            for place, score in (await index.scores(query, lambda passage: True)).items():
                passage = index.passages[place]
                scored = score, passage.created_at, passage
                best[passage[:3]] = max(best.get(passage[:3], scored), scored)
            return [
                Hit(
                    names[p.session_id],
                    message_id(*p[:3]),
                    p.turn,
                    p.role,
                    p.text,
                    to_datetime(at),
                    score,
                )
                for score, at, p in heapq.nlargest(limit, best.values())
            ]

        return await self._run(reach, find)

    async def _run(
        self, reach: Reach, find: Callable[[Index, Sequence[SessionRecord]], Awaitable[T]]
    ) -> T:
        """In a task of the runtime's, so that indexing goes on when its caller stops waiting."""
        self._searches += 1
        index = self._indexes.pop(reach, None) or Index(self._storage, self._threads)
        self._indexes[reach] = index
        index.users += 1
        done, scope = anyio.Event(), anyio.CancelScope()
        outcome: Any = ClosedError()
        waiting = True

        async def work() -> None:
            nonlocal outcome
            try:
                with scope:
                    async with index.lock:
                        if waiting:
                            sessions = await self._sessions(reach)
                            await index.catch_up(sessions)
                            outcome = await find(index, sessions) if waiting else None
            except Exception as error:
                outcome = error
            finally:
                self._scopes.discard(scope)
                index.users -= 1
                self._tidy(reach, index)
                done.set()

        self._scopes.add(scope)
        self._context.run(self._tasks.start_soon, work)
        try:
            await done.wait()
        finally:
            waiting = False
        if isinstance(outcome, Exception):
            raise outcome
        result: T = outcome
        return result

    async def _sessions(self, reach: Reach) -> Sequence[SessionRecord]:
        if isinstance(reach, SessionKey):
            session = await self._storage.session(reach)
            return [session] if session else []
        return await self._storage.scan(Scan(reach, limit=2**31 - 1))

    def _tidy(self, reach: Reach, used: Index) -> None:
        if self._indexes.get(reach) is not used:
            _close_if_idle(used)
        weight = sum(len(index.passages) + _INDEX_WEIGHT for index in self._indexes.values())
        # The newest stays whatever its size, or it would be built again for each search.
        while weight > self._max_passages and len(self._indexes) > 1:
            _, index = self._indexes.popitem(last=False)
            weight -= len(index.passages) + _INDEX_WEIGHT
            _close_if_idle(index)

    def forget(self, key: SessionKey) -> None:
        """The session was deleted. Its words must not stay in memory until the next search."""
        for reach in (key, _scope_of(key)):
            if index := self._indexes.pop(reach, None):
                _close_if_idle(index)

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()
        while self._indexes:
            _close_if_idle(self._indexes.popitem()[1])

    def statistics(self) -> RecallStatistics:
        passages = sum(len(index.passages) for index in self._indexes.values())
        return RecallStatistics(passages, self._searches, self._late, self._failed)


def _close_if_idle(index: Index) -> None:
    """Otherwise its last user closes it."""
    if not index.users:
        index.close()
