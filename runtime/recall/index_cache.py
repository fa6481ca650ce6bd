"""Keep the indexes that are in use, and lend each to one search at a time.

A search runs in a task of the runtime's, not in its caller's:

    waiting for the index's lock -> catching up with storage -> finding -> done

If the caller stops waiting before the search has the lock, the search is cancelled. After that it
still catches up, so that a session too long to index within one turn's timeout is ready for the
next turn.

A deletion can commit while a search runs. `forget` then marks the search as stale, and `run`
repeats it. So a deleted message is never returned. The session leaves its scope's index as soon as
the lock is free, without waiting for the next search.

An index is closed only when it has no users. One that leaves the cache while it is in use is closed
by its last user.
"""

import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from runtime.errors import ClosedError
from runtime.recall.eviction import Held, to_evict
from runtime.recall.index import Index
from runtime.recall.listing import Reach
from runtime.recall.shares import Shares
from runtime.storage.fair_reads import ReadLane
from runtime.values.keys import SessionKey

T = TypeVar("T")
# It returns a result, and the ids of the sessions whose words are in it.
Find = Callable[[Index], Awaitable[tuple[T, Collection[int]]]]

# This process is not told when another deletes a session, so an idle copy must expire.
MAX_IDLE = 600.0


def scope_of(key: SessionKey) -> tuple[str, str, str]:
    return key.tenant, key.user, key.source


def _tenant_of(reach: Reach) -> str:
    return reach.tenant if isinstance(reach, SessionKey) else reach[0]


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
        self._shares = Shares()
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
        index = self._indexes.pop(reach, None) or Index(
            reach, self._reads.of(reach), self._shares.of(_tenant_of(reach))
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
                    await index.catch_up()
                    if search.is_awaited:
                        search.outcome = await _find_confirmed(index, search.find)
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

    def _make_room(self, used: Index) -> None:
        if sum(index.weight for index in self._indexes.values()) <= self._max_passages:
            return
        # Keep an index that is being built, or each search would begin another copy.
        held = [
            Held(_tenant_of(reach), index.weight, index.users > 0 or index is used)
            for reach, index in self._indexes.items()
        ]
        reaches = list(self._indexes)
        for at in to_evict(held, self._max_passages):
            self._indexes.pop(reaches[at]).close()

    async def _expire(self, scope: anyio.CancelScope) -> None:
        with scope:
            while self._indexes:
                await anyio.sleep(MAX_IDLE / 10)
                for reach, index in list(self._indexes.items()):
                    if not index.users and anyio.current_time() - index.used_at >= MAX_IDLE:
                        self._indexes.pop(reach).close()
        self._expiry = None

    def note_write(self, key: SessionKey) -> None:
        if self._indexes and (index := self._indexes.get(scope_of(key))):
            index.listing.note_write(key)

    def forget(self, key: SessionKey) -> None:
        """Drop a deleted session, whose words must neither stay in memory nor reach a prompt."""
        reaches = key, scope_of(key)
        for search in self._searches:
            search.is_stale |= search.reach in reaches
        if index := self._indexes.pop(key, None):
            _close_if_idle(index)
        if index := self._indexes.get(scope := scope_of(key)):
            is_dropping = bool(index.deleted)
            index.note_deletion(key)
            if 2 * index.deleted_passages >= len(index.passages):
                # Building the rest again costs less than removing this much.
                _close_if_idle(self._indexes.pop(scope))
            elif not is_dropping:
                index.users += 1
                self._context.run(self._tasks.start_soon, self._drop_deleted, scope, index)

    async def _drop_deleted(self, scope: Reach, index: Index) -> None:
        try:
            async with index.lock:
                if self._indexes.get(scope) is index:
                    await index.drop_deleted()
        except Exception:  # No thread could be started, for example. Closing needs none.
            if self._indexes.get(scope) is index:
                del self._indexes[scope]
        finally:
            index.users -= 1
            if self._indexes.get(scope) is not index:
                _close_if_idle(index)

    def close(self) -> None:
        self._closed = True
        for search in self._searches:
            search.scope.cancel()
        if self._expiry is not None:
            self._expiry.cancel()
        while self._indexes:
            _close_if_idle(self._indexes.popitem()[1])


async def _find_confirmed(index: Index, find: Find[T]) -> T:
    """Find again after a full listing, if the result came from a session that has changed."""
    result, session_ids = await find(index)
    if not await index.listing.confirm([index.keys[each] for each in session_ids]):
        index.listing.distrust()
        await index.catch_up()
        result, _ = await find(index)
    return result


def _close_if_idle(index: Index) -> None:
    """An index that is in use is closed later, by its last user."""
    if not index.users:
        index.close()
