"""Keep the indexes that are in use, and lend each to one search at a time.

A search runs in a task of the runtime's, not in its caller's:

    waiting for the index's lock -> catching up with storage -> finding -> done

If the caller stops waiting before the search has the lock, the search is cancelled. After that it
still catches up, so that a session too long to index within one turn's timeout is ready for the
next turn.

A deletion can commit while a search runs. `forget` then takes the index out of the cache and marks
the search as stale, and `run` repeats it on a new index. So a deleted message is never returned.

An index is closed only when it has no users. One that leaves the cache while it is in use is closed
by its last user.
"""

import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from runtime.errors import ClosedError
from runtime.recall.index import Index
from runtime.recall.threads import IndexThreads
from runtime.storage.base import Scan
from runtime.storage.fair_reads import ReadLane
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

T = TypeVar("T")
# What an index covers: a session's key, or a scope's tenant, user and source.
Reach = SessionKey | tuple[str, str, str]
Find = Callable[[Index, Sequence[SessionRecord]], Awaitable[T]]

# This process is not told when another deletes a session, so an idle copy must expire.
MAX_IDLE = 600.0


def scope_of(key: SessionKey) -> tuple[str, str, str]:
    return key.tenant, key.user, key.source


@dataclass(slots=True, eq=False)
class _Search:
    reach: Reach
    find: Find[Any]
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)
    outcome: Any = field(default_factory=ClosedError)
    has_begun: bool = False
    is_awaited: bool = True
    # A session in its reach was deleted after it had listed them.
    is_stale: bool = False


class IndexCache:
    def __init__(self, reads: ReadLane, tasks: TaskGroup, max_passages: int) -> None:
        self._reads = reads
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self._threads = IndexThreads()
        self._indexes: OrderedDict[Reach, Index] = OrderedDict()
        self._max_passages = max_passages
        self._searches: set[_Search] = set()
        self._expiry: anyio.CancelScope | None = None
        self._closed = False

    @property
    def passages(self) -> int:
        return sum(len(index.passages) for index in self._indexes.values())

    async def run(self, reach: Reach, find: Find[T]) -> T:
        """Bring the index of `reach` up to date, and return what `find` finds in it."""
        while not self._closed:
            search = self._start(reach, find)
            try:
                await search.done.wait()
            finally:
                search.is_awaited = False
                if not search.has_begun:
                    search.scope.cancel()
                if search.done.is_set():
                    self._searches.discard(search)
            if isinstance(search.outcome, Exception):
                raise search.outcome
            if not search.is_stale:
                result: T = search.outcome
                return result
        raise ClosedError

    def _start(self, reach: Reach, find: Find[Any]) -> _Search:
        tenant = reach.tenant if isinstance(reach, SessionKey) else reach[0]
        index = self._indexes.pop(reach, None) or Index(
            self._reads.of(reach), self._threads.of(tenant)
        )
        self._indexes[reach] = index
        index.users += 1
        search = _Search(reach, find)
        self._searches.add(search)
        self._context.run(self._tasks.start_soon, self._work, search, index)
        if self._expiry is None:
            self._expiry = anyio.CancelScope()
            self._context.run(self._tasks.start_soon, self._expire, self._expiry)
        return search

    async def _work(self, search: _Search, index: Index) -> None:
        try:
            with search.scope:
                async with index.lock:
                    search.has_begun, search.is_stale = True, False
                    sessions = await self._sessions(search.reach)
                    await index.catch_up(sessions)
                    if search.is_awaited:
                        search.outcome = await search.find(index, sessions)
        except Exception as error:
            search.outcome = error
        finally:
            search.done.set()
            if not search.is_awaited:
                self._searches.discard(search)
            index.users -= 1
            index.used_at = anyio.current_time()
            if self._indexes.get(search.reach) is not index:
                _close_if_idle(index)
            self._make_room(index)

    async def _sessions(self, reach: Reach) -> Sequence[SessionRecord]:
        if isinstance(reach, SessionKey):
            session = await self._reads.of(reach).session(reach)
            return [session] if session else []
        return await self._reads.of(reach).scan(Scan(reach, limit=2**31 - 1))

    def _make_room(self, used: Index) -> None:
        """Close the least recently used indexes that do not fit in `max_passages`.

        One index that exceeds the limit by itself is kept as well, and does not count against it.
        """
        room, has_oversized = self._max_passages, False
        for reach, index in reversed(list(self._indexes.items())):
            if (weight := index.weight) > self._max_passages:
                fits, has_oversized = not has_oversized, True
            else:
                room -= weight
                fits = room >= 0
            # Keep an index that is being built, or each search would begin another copy.
            if not fits and not index.users and index is not used:
                self._indexes.pop(reach).close()

    async def _expire(self, scope: anyio.CancelScope) -> None:
        with scope:
            while self._indexes:
                await anyio.sleep(MAX_IDLE / 10)
                for reach, index in list(self._indexes.items()):
                    if not index.users and anyio.current_time() - index.used_at >= MAX_IDLE:
                        self._indexes.pop(reach).close()
        self._expiry = None

    def forget(self, key: SessionKey) -> None:
        """Drop a deleted session, whose words must neither stay in memory nor reach a prompt."""
        reaches = key, scope_of(key)
        for search in self._searches:
            search.is_stale |= search.reach in reaches
        for reach in reaches:
            if index := self._indexes.pop(reach, None):
                _close_if_idle(index)

    def close(self) -> None:
        self._closed = True
        for search in self._searches:
            search.scope.cancel()
        if self._expiry is not None:
            self._expiry.cancel()
        while self._indexes:
            _close_if_idle(self._indexes.popitem()[1])


def _close_if_idle(index: Index) -> None:
    """An index that is in use is closed later, by its last user."""
    if not index.users:
        index.close()
