"""Share the storage's readers between tenants.

A read that is done for a tenant takes a slot in one of two *lanes*. Turns have one, to load their
history. Everything else has the other: listings, histories, previews, search, followers and jobs.
So nothing that callers do can take a turn's slot. The runtime's own reads, such as those of
heartbeats and notices, use the storage directly and wait in neither lane.

Waiting reads are served in the scheduler's fair order, by the time for which each tenant has held
slots. A read that could be of any size is done in pages, and queues again for each of them.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar, TypeVarTuple

import anyio

from runtime.scheduler.backlog import RequestState
from runtime.scheduler.semaphore import FairSemaphore
from runtime.storage.base import (
    READ_SLOTS,
    DamagedError,
    Reader,
    Scan,
    Storage,
    abandoned_read,
    damaged,
)
from runtime.values.embeddings import VectorMark
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits, Priority
from runtime.values.messages import Usage
from runtime.values.records import Marks, SessionRecord, StoredTurn

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Each page takes a few milliseconds to decode, which on Redis is time on the event loop.
_SESSIONS_PER_PAGE = 500
_TURNS_IN_FIRST_PAGE = 100
_ROWS_PER_PAGE = 500
_CHARACTERS_PER_PAGE = 2**21
_MAX_LISTING_IN_ONE_READ = 2000


class ReadLane:
    """A number of slots for reading, which tenants share."""

    def __init__(self, storage: Storage, limits: Limits, slots: int = READ_SLOTS) -> None:
        self._storage = storage
        self._slots = FairSemaphore(slots, limits)

    def of(self, owner: SessionKey | tuple[str, ...]) -> "TenantReader":
        """Read on behalf of a session's user, or of the owner whose keys begin with these parts."""
        if isinstance(owner, SessionKey):
            return TenantReader(self._storage, self._slots, owner.tenant, owner.user, owner)
        tenant, user, *_ = *owner, "", ""
        return TenantReader(self._storage, self._slots, tenant, user)


class TenantReader(Reader):
    __slots__ = ("_key", "_slots", "_storage", "_tenant", "_user")

    def __init__(
        self,
        storage: Storage,
        slots: FairSemaphore,
        tenant: str,
        user: str,
        key: SessionKey | None = None,
    ) -> None:
        self._key = key
        self._storage = storage
        self._slots = slots
        self._tenant = tenant
        self._user = user

    async def run(self, read: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        """Call a method of the storage in a slot. What it reads must be bounded."""
        granted = anyio.Event()
        request = self._slots.request(self._tenant, self._user, Priority.MEDIUM, granted.set)
        try:
            if request.state is RequestState.WAITING:
                await granted.wait()
            return await read(*args)
        finally:
            if (running := abandoned_read.get()) is None:
                self._slots.release(request)
            else:
                abandoned_read.set(None)
                self._slots.release_after(request, running)

    async def session(self, key: SessionKey) -> SessionRecord | None:
        return await self.run(self._storage.session, key)

    async def sessions(self, keys: Sequence[SessionKey]) -> list[SessionRecord]:
        found: list[SessionRecord] = []
        for start in range(0, len(keys), _SESSIONS_PER_PAGE):
            page = keys[start : start + _SESSIONS_PER_PAGE]
            found += await self.run(self._storage.sessions, page)
        return found

    async def marks(self, session_id: int) -> Marks:
        try:
            return await self.run(self._storage.marks, session_id)
        except DamagedError:
            raise damaged(self._key or session_id, "its summaries cannot be read") from None

    async def blob(self, session_id: int, blob_id: str) -> bytes | None:
        return await self.run(self._storage.blob, session_id, blob_id)

    async def vectors(
        self, session_id: int, model: int, digests: Sequence[int]
    ) -> dict[int, bytes]:
        return await self.run(self._storage.vectors, session_id, model, digests)

    async def vector_marks(self, session_ids: Sequence[int]) -> dict[int, VectorMark]:
        return await self.run(self._storage.vector_marks, session_ids)

    async def turns(
        self, session_id: int, first: int, last: int, from_row: int = 0
    ) -> list[StoredTurn]:
        """A reader that was made for one session also finds out whether rows are missing."""
        if from_row:
            return await self.run(self._storage.turns, session_id, first, last, from_row)
        if (key := self._key) is None:
            return await self._turns(session_id, first, last)
        try:
            found = await self._turns(session_id, first, last)
            if is_whole(found, first, last):
                return found
            # The session may just be shorter, have grown since, or have been deleted.
            last = min(last, await self._last_turn(key, session_id))
            if is_whole(found, first, last) or not last:
                return found
            found = await self._turns(session_id, first, last)
            if is_whole(found, first, last) or await self._last_turn(key, session_id) < last:
                return found
        except DamagedError:
            raise damaged(key, "some of its rows cannot be read") from None
        raise damaged(key, "some of its rows are missing")

    async def _last_turn(self, key: SessionKey, session_id: int) -> int:
        session = await self.session(key)
        return session.last_turn if session and session.id == session_id else 0

    async def _turns(self, session_id: int, first: int, last: int) -> list[StoredTurn]:
        found: list[StoredTurn] = []
        start, size = max(first, 1), _TURNS_IN_FIRST_PAGE
        while True:
            end, page = await self.run(self._page, session_id, start, min(start + size - 1, last))
            if found and not page:
                # Either the session ends here or it was deleted. A part must not pass for it all.
                still_there = await self.run(self._storage.turns, session_id, start - 1, start - 1)
                return found if still_there else []
            found += page
            if end == last or len(page) <= end - start:
                return found
            start, size = end + 1, _next_page_size(page)

    async def _page(self, session_id: int, first: int, last: int) -> tuple[int, list[StoredTurn]]:
        """Earlier turns do not tell how large these are, so storage is asked where to stop."""
        if first < last:
            last = await self._storage.page_end(session_id, first, last)
        return last, await self._storage.turns(session_id, first, last)

    async def scan(self, scan: Scan) -> list[SessionRecord]:
        found: list[SessionRecord] = []
        while True:
            size = min(scan.limit - len(found), _SESSIONS_PER_PAGE)
            after = found[-1].key if found else scan.after
            page = await self.run(self._storage.scan, scan._replace(after=after, limit=size))
            found += page
            if len(page) < size or len(found) == scan.limit:
                return found

    async def usage(self, owner: tuple[str, ...]) -> Usage:
        """Total the usage of the sessions whose keys begin with the parts in `owner`."""
        total, after = await self.run(self._storage.usage_page, owner, None)
        while after is not None:
            more, after = await self.run(self._storage.usage_page, owner, after)
            total += more
        return total

    async def recent_sessions(
        self, scope: tuple[str, str, str], limit: int | None, offset: int
    ) -> list[SessionRecord]:
        """List the sessions of a tenant, user and source, the most recently active first."""
        if limit is not None and limit <= _MAX_LISTING_IN_ONE_READ:
            found = await self.run(self._storage.recent_sessions, scope, limit, offset)
            if found is not None:
                return found
        # Pages go by key, since by time they would miss a session that became active meanwhile.
        found = await self.scan(Scan(scope, limit=2**31 - 1))
        found.sort(key=lambda session: -session.updated_at)
        return found[offset:][:limit]


def is_whole(turns: Sequence[StoredTurn], first: int, last: int) -> bool:
    has_all_rows = all(len(turn.rows) >= turn.record.size for turn in turns)
    return has_all_rows and len(turns) > last - max(first, 1)


def _next_page_size(page: Sequence[StoredTurn]) -> int:
    """The number of turns that fill a page, if they are like these."""
    rows = sum(len(turn.rows) or 1 for turn in page)  # A damaged turn may have none.
    characters = sum(len(row.content.text) for turn in page for row in turn.messages)
    fullness = max(rows / _ROWS_PER_PAGE, characters / _CHARACTERS_PER_PAGE)
    return max(int(len(page) / fullness), 1)
