"""Keeps the indexes that are in use, and lends each to one search at a time."""

import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from runtime.errors import ClosedError
from runtime.recall.index import Index
from runtime.recall.threads import Threads
from runtime.storage.base import Scan, Storage
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

T = TypeVar("T")
# A session's key, or the three parts of a scope.
Reach = SessionKey | tuple[str, str, str]
Find = Callable[[Index, Sequence[SessionRecord]], Awaitable[T]]

# Nobody tells this process when another deletes a session.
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


class Indexes:
    def __init__(self, storage: Storage, tasks: TaskGroup, max_passages: int) -> None:
        self._storage = storage
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self._threads = Threads()
        self._indexes: OrderedDict[Reach, Index] = OrderedDict()
        self._max_passages = max_passages
        self._searches: set[_Search] = set()
        self._expiry: anyio.CancelScope | None = None
        self._closed = False

    @property
    def passages(self) -> int:
        return sum(len(index.passages) for index in self._indexes.values())

    async def run(self, reach: Reach, find: Find[T]) -> T:
        """In a task of the runtime's, so that indexing goes on when its caller stops waiting."""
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
        index = self._indexes.pop(reach, None) or Index(self._storage, self._threads.of(tenant))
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
            session = await self._storage.session(reach)
            return [session] if session else []
        return await self._storage.scan(Scan(reach, limit=2**31 - 1))

    def _make_room(self, used: Index) -> None:
        """One index that is larger than all the room is held beside it, and pushes out no other."""
        room, has_giant = self._max_passages, False
        for reach, index in reversed(list(self._indexes.items())):
            if (weight := index.weight) > self._max_passages:
                fits, has_giant = not has_giant, True
            else:
                room -= weight
                fits = room >= 0
            # One that is being built stays, or each search would begin another copy.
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
        """The session was deleted. Its words must not stay in memory, nor reach a prompt."""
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
    """Otherwise its last user closes it."""
    if not index.users:
        index.close()
