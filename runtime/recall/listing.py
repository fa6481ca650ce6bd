"""Find out which sessions of an index have changed, without reading the row of each.

A small scope is listed in full for every search. For a large one, a search reads only:

- the sessions that this process has written since the last search;
- the most recently active ones, until a page of them ends with rows that are known already;
- whether storage has as many sessions as are known. One that another process has deleted is found
  by bisection. If the numbers still differ, the scope is listed in full.

That misses a change by another process that leaves both the number of sessions and the latest ones
as they were, as an import or a failover can. So `confirm` checks the sessions that a result comes
from, and a full listing is repeated at intervals that grow with the scope.
"""

from collections.abc import Iterable

from runtime.storage.base import Scan
from runtime.storage.fair_reads import TenantReader
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

# What an index covers: a session's key, or a scope's tenant, user and source.
Reach = SessionKey | tuple[str, str, str]
# Sessions as they are now. None stands for one that is gone.
Rows = dict[SessionKey, SessionRecord | None]

SMALL_SCOPE = 64
_RECENT_PAGES = (16, 128, 1024)
# Processes do not commit quite in the order of their clocks, so one known row would prove little.
_KNOWN_AT_END = 8
_SUSPECTS = 32
# Full listings cost this many rows for each search, on average.
ROWS_PER_SEARCH = 16


class Listing:
    """The rows of the sessions in one reach, as they were last read."""

    def __init__(self, reader: TenantReader, reach: Reach) -> None:
        self._reader = reader
        self._reach = reach
        self._known: dict[SessionKey, SessionRecord] = {}
        self._written: set[SessionKey] = set()
        self._just_read: Rows = {}
        self._searches_until_full = 0

    def note_write(self, key: SessionKey) -> None:
        self._written.add(key)
        if len(self._written) > _RECENT_PAGES[-1]:
            self.distrust()

    def distrust(self) -> None:
        """Make the next `refresh` return every session."""
        self._searches_until_full = 0
        self._written.clear()

    async def refresh(self) -> Rows:
        """Return the sessions that may have changed. Call `distrust` unless all were taken in."""
        reach, written = self._reach, list(self._written)
        self._written.clear()
        self._just_read = {}
        if isinstance(reach, SessionKey):
            self._learn({reach: await self._reader.session(reach)})
            return self._just_read
        self._searches_until_full -= 1
        is_due = self._searches_until_full < 0 or len(self._known) <= SMALL_SCOPE
        if is_due or not await self._read_changes(reach, written):
            # Set this first, so that a `distrust` during the read is not overwritten.
            self._searches_until_full = 1
            found = await self._reader.scan(Scan(reach, limit=2**31 - 1))
            self._searches_until_full *= len(found) // ROWS_PER_SEARCH
            self._learn(dict.fromkeys(self._known) | {each.key: each for each in found})
        return self._just_read

    async def _read_changes(self, scope: tuple[str, str, str], written: list[SessionKey]) -> bool:
        """Return whether what was read accounts for the whole scope."""
        for size in _RECENT_PAGES:
            page = await self._reader.recent_sessions(scope, size, 0)
            if all(self._known.get(each.key) == each for each in page[-_KNOWN_AT_END:]):
                break
        else:
            return False
        self._learn({each.key: each for each in page})
        self._learn(await self._unread(written))
        if await self._has_as_many(scope):
            return True
        self._learn(await self._unread(await self._suspects(scope)))
        return await self._has_as_many(scope)

    async def _has_as_many(self, scope: tuple[str, str, str]) -> bool:
        last = await self._reader.recent_sessions(scope, 2, max(len(self._known) - 1, 0))
        return len(last) == 1 and bool(self._known)

    async def _suspects(self, scope: tuple[str, str, str]) -> list[SessionKey]:
        """Return the known sessions around the first place where storage's order differs."""
        known = sorted(
            self._known.values(), key=lambda row: (-row.updated_at, row.key.conversation)
        )
        low, high = 0, len(known)
        while high - low > _SUSPECTS:
            middle = (low + high) // 2
            if await self._reader.recent_sessions(scope, 1, middle) == [known[middle]]:
                low = middle + 1
            else:
                high = middle
        return [row.key for row in known[low : high + 1]]

    async def confirm(self, keys: Iterable[SessionKey]) -> bool:
        """Return whether these sessions were read by the last `refresh`, or are still as known."""
        rows = await self._unread(keys)
        return all(self._known.get(key) == row for key, row in rows.items())

    async def _unread(self, keys: Iterable[SessionKey]) -> Rows:
        unread = [key for key in keys if key not in self._just_read]
        found = await self._reader.sessions(unread)
        return dict.fromkeys(unread) | {each.key: each for each in found}

    def _learn(self, rows: Rows) -> None:
        self._just_read |= rows
        for key, row in rows.items():
            if row is None:
                self._known.pop(key, None)
            else:
                self._known[key] = row
