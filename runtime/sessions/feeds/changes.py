"""The feed of a scope's list of sessions."""

from collections import deque
from itertools import count

from runtime.errors import InvalidInputError
from runtime.sessions.feeds.base import BaseFeed
from runtime.sessions.parts import Parts
from runtime.sessions.transcript import to_info
from runtime.sessions.watcher import Watch
from runtime.storage.encoding import path_range
from runtime.storage.news import News, NewsKind, differences
from runtime.values.feeds import Change
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

# Where a commit may have left no news, this many of the most recently active are compared.
_COMPARED = 50


class ChangeFeed(BaseFeed[Change]):
    """What `Scope.changes` returns. Iterate over it, in an `async with` if you like.

    It opens on entering or at the first read, and closes on leaving or once it is dropped.
    """

    def __init__(self, parts: Parts, owner: tuple[str, str, str], after: str | None) -> None:
        if after is not None and not (isinstance(after, str) and after.isdecimal()):
            raise InvalidInputError("`after` must be the `position` of a change.")
        super().__init__(parts, owner[0], path_range(owner)[0])
        self._owner = owner
        self._is_resumed = after is not None
        self._numbers = count(1)
        self._position = "0"
        self._ready: deque[Change] = deque()
        # As the reader knows them. It is kept only while news may be missed.
        self._recent: dict[SessionKey, SessionRecord] | None = None

    @property
    def position(self) -> str:
        """That of the last change, or of the start."""
        return self._position

    async def _begin(self, watch: Watch) -> None:
        if self._parts.watcher.may_miss_news(watch):
            self._recent = await self._read_recent()
        if self._is_resumed:
            watch.lose()

    async def _next(self, watch: Watch) -> Change:
        while not self._ready:
            if watch.is_lost:
                watch.is_lost = False
                self._ready.append(Change(str(next(self._numbers)), "reset"))
            elif watch.heard:
                await self._read_heard(watch)
            elif self._must_look:
                await self._compare(watch)
            else:
                await self._wait(watch, watch.version)
        self._position = self._ready[0].position
        return self._ready.popleft()

    async def _read_heard(self, watch: Watch) -> None:
        heard, watch.heard = watch.heard, {}
        try:
            found = await self._parts.services.reader(self._owner).sessions(list(heard))
        except BaseException:
            later, watch.heard = watch.heard, heard
            for key, kinds in later.items():
                heard.setdefault(key, set()).update(kinds)
            raise
        sessions = {each.key: each for each in found}
        for key, kinds in heard.items():
            self._report(key, kinds, sessions.get(key))

    def _report(self, key: SessionKey, kinds: set[NewsKind], now: SessionRecord | None) -> None:
        numbers, name = self._numbers, key.conversation
        if NewsKind.DELETED in kinds:
            self._ready.append(Change(str(next(numbers)), "deleted", name))
            if self._recent:
                self._recent.pop(key, None)
        if now is None:
            return  # The news of its deletion is among these, or is on its way.
        if self._recent is not None and (key in self._recent or len(self._recent) < 2 * _COMPARED):
            self._recent[key] = now
        if NewsKind.CREATED in kinds:
            self._ready.append(Change(str(next(numbers)), "created", name, to_info(now)))
            return
        if NewsKind.RENAMED in kinds:
            self._ready.append(Change(str(next(numbers)), "renamed", name, to_info(now)))
        if NewsKind.UPDATED in kinds:
            self._ready.append(Change(str(next(numbers)), "updated", name, to_info(now)))

    async def _read_recent(self) -> dict[SessionKey, SessionRecord]:
        reader = self._parts.services.reader(self._owner)
        return {each.key: each for each in await reader.recent_sessions(self._owner, _COMPARED, 0)}

    async def _compare(self, watch: Watch) -> None:
        """Make up the news of commits that left none."""
        watcher, known = self._parts.watcher, self._recent or {}
        recent = await self._read_recent()
        # These were deleted, or else others have become more recent.
        absent = await self._parts.services.reader(self._owner).sessions([*known.keys() - recent])
        now = recent | {each.key: each for each in absent}
        times = [each.updated_at for each in known.values()]
        horizon = min(times) if len(times) >= _COMPARED else 0
        for key in now | known:
            kinds = differences(known.get(key), now.get(key))
            # One that we did not know may be an old one, which has moved up the list.
            if key not in known and now[key].created_at <= horizon:
                kinds = [NewsKind.UPDATED] if now[key].updated_at > horizon else []
            for kind in kinds:
                watch.hear(News(key, kind))
        self._recent = recent if watcher.may_miss_news(watch) else None
        self._look_at = watcher.next_look(watch)
