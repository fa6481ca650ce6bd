"""One task that takes this process's news from storage, and tells the feeds that it concerns.

It reads nothing else. A feed reads what changed when its own reader asks for more, in its tenant's
share of the reads. So an idle feed costs no read and no task, and a slow one holds nobody up.

Invariants:

- A feed reads only after storage has its watch, so it sees a commit or else gets the news of it.
- If news may have been lost, every watch is stored again, and only then told that it is `lost`.
- With no feeds, storage has no watches of this process, and the task sleeps.

Races:

- On an SQL server, a commit can look for watches before ours is stored, and land after our first
  read. A process of format 1 leaves no news at all. So a feed also looks at `next_look`.
- A feed that is dropped unclosed is collected on any thread, so that only queues its watch.
"""

import contextvars
import math
from collections import deque
from typing import Any

import anyio
from anyio.abc import TaskGroup

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, StorageError
from runtime.scheduler.admission import Admission
from runtime.sessions.services import Services
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.encoding import to_path
from runtime.storage.news import NEWS_PER_READ, PRESENCE, News, NewsKind, scope_path
from runtime.values.keys import SessionKey

_POLL_INTERVAL = 0.1
_PAUSE_AFTER_FAILURE = 0.5
_PATHS_PER_WRITE = 500
# How many pieces of news are given to feeds before other tasks get the event loop.
_TOLD_AT_ONCE = 2000
# The pauses between a new feed's looks for commits that overlapped its start.
_SETTLING = (1.0, 4.0, 25.0)
# How often all feeds together look for what a process of format 1 has written.
_LOOKS_PER_SECOND = 100
# A reader that is behind on more sessions than this is told to list them again.
MAX_BEHIND = 1000


class Watch:
    """What one feed has heard."""

    __slots__ = ("heard", "is_closed", "is_lost", "path", "pauses", "tenant", "version", "wakeup")

    def __init__(self, tenant: str, path: str, pauses: tuple[float, ...]) -> None:
        self.tenant = tenant
        self.path = path
        self.pauses = pauses
        # It rises whenever storage may have something new.
        self.version = 0
        # For a scope: the news that its feed has yet to take, and whether some is missing.
        self.heard: dict[SessionKey, set[NewsKind]] = {}
        self.is_lost = False
        self.is_closed = False
        self.wakeup = Wakeup()

    def wake(self) -> None:
        self.version += 1
        self.wakeup.notify()

    def hear(self, news: News) -> None:
        if news.key not in self.heard and len(self.heard) >= MAX_BEHIND:
            self.lose()
        elif not self.is_lost:
            self.heard.setdefault(news.key, set()).add(news.kind)
            self.wake()

    def lose(self) -> None:
        self.is_lost = True
        self.heard.clear()
        self.wake()


class Watcher:
    def __init__(self, services: Services, tasks: TaskGroup) -> None:
        self._tasks = tasks
        # The task outlives the first feed, so it must not hold that caller's context variables.
        self._context = contextvars.copy_context()
        self._is_started = False
        self._services = services
        self._storage = services.storage
        self._admission = Admission(services.limits, "feeds", "max_feeds")
        self._watches: dict[str, dict[Watch, None]] = {}
        self._dropped: deque[Watch] = deque()
        # The paths that storage surely has, and those for which it may differ from `_watches`.
        self._stored: set[str] = set()
        self._unsettled: set[str] = set()
        self._has_lost_news = False
        self._failure: StorageError | None = None
        self._is_closed = False
        self._work = Wakeup()
        self._progress = Wakeup()

    async def open(self, tenant: str, path: str) -> Watch:
        """Return once every later commit under `path` will be heard of."""
        self._check_open()
        self._close_dropped()
        self._admission.check(tenant)
        self._admission.enter(tenant)
        if not self._is_started:
            self._is_started = True
            self._services.commits.subscribe(self._wake_session_feeds)
            self._context.run(self._tasks.start_soon, self._run)
        watch = Watch(tenant, path, _SETTLING if self._storage.commits_overlap else ())
        self._watches.setdefault(path, {})[watch] = None
        try:
            failure = self._failure
            if path not in self._stored:
                self._unsettled.add(path)
                self._work.notify()
            while path not in self._stored:
                await self._progress.wait()
                self._check_open()
                if self._failure and self._failure is not failure:
                    raise StorageError(*self._failure.args)
        except BaseException:
            self.close(watch)
            raise
        watch.is_lost = False  # Its feed has read nothing yet.
        return watch

    def may_miss_news(self, watch: Watch) -> bool:
        return bool(watch.pauses) or not self._services.peers.know_format_2

    def next_look(self, watch: Watch) -> float:
        """When its feed should read storage, even if no news has come."""
        pause = math.inf
        if not self._services.peers.know_format_2:
            pause = max(1.0, self._admission.total / _LOOKS_PER_SECOND)
        elif watch.pauses:
            pause, watch.pauses = watch.pauses[0], watch.pauses[1:]
        return anyio.current_time() + pause

    async def wait(self, watch: Watch, seen: int, deadline: float) -> None:
        """Return when its version is past `seen`, it is closed, or `deadline` has come."""
        self._check_open()
        async with self._services.pool.slot_released():
            with anyio.CancelScope(deadline=deadline):
                while watch.version == seen and not watch.is_closed and not self._is_closed:
                    await watch.wakeup.wait()
        self._check_open()

    def close(self, watch: Watch) -> None:
        if watch.is_closed:
            return
        watch.is_closed = True
        watch.wake()
        self._admission.leave(watch.tenant)
        del self._watches[watch.path][watch]
        if not self._watches[watch.path]:
            del self._watches[watch.path]
            self._unsettled.add(watch.path)

    def close_later(self, watch: Watch) -> None:
        """Any thread may call this."""
        self._dropped.append(watch)

    def _close_dropped(self) -> None:
        while self._dropped:
            self.close(self._dropped.popleft())

    def _check_open(self) -> None:
        self._services.check_thread()
        if self._is_closed:
            raise ClosedError

    def stop(self) -> None:
        """The runtime is closing. Readers who wait get `ClosedError`."""
        self._is_closed = True
        self._progress.notify()
        for watches in self._watches.values():
            for watch in watches:
                watch.wake()

    def _wake_session_feeds(self, write: Write[Any], outcome: WriteOutcome) -> None:
        """The news of our own commit comes too, but a reply's first words should not await it."""
        if self._watches:
            for watch in self._watches.get(to_path(write.key), ()):
                watch.wake()

    async def _run(self) -> None:
        while True:
            self._close_dropped()
            if not self._watches and not self._unsettled:
                await self._work.wait()
            try:
                await self._store_watches()
                has_more = bool(self._stored) and await self._take_news()
            except StorageError as error:
                # The heartbeat reports the outage.
                self._failure = error
                self._start_again()
                self._progress.notify()
                await anyio.sleep(_PAUSE_AFTER_FAILURE)
                continue
            if not has_more and not self._unsettled:
                with anyio.move_on_after(_POLL_INTERVAL):
                    await self._work.wait()

    def _start_again(self) -> None:
        self._unsettled |= self._stored
        self._stored.clear()
        self._has_lost_news = True

    async def _store_watches(self) -> None:
        if self._watches and PRESENCE not in self._stored:
            # It goes first, so that it is gone if any path after it is.
            await self._store([PRESENCE], [])
        paths = list(self._unsettled - {PRESENCE})
        for start in range(0, len(paths), _PATHS_PER_WRITE):
            page = paths[start : start + _PATHS_PER_WRITE]
            # A feed that has just opened waits for the next pass, which stores `PRESENCE` first.
            add = [path for path in page if path in self._watches and PRESENCE in self._stored]
            await self._store(add, [path for path in page if path not in self._watches])
        if not self._watches and (PRESENCE in self._stored or PRESENCE in self._unsettled):
            await self._store([], [PRESENCE])
        if self._has_lost_news and (self._stored or not self._watches):
            self._has_lost_news = False
            for watches in self._watches.values():
                for watch in watches:
                    watch.lose()

    async def _store(self, add: list[str], remove: list[str]) -> None:
        self._unsettled.difference_update(add, remove)
        self._stored.difference_update(remove)
        try:
            await self._storage.watch(self._services.process, add, remove)
        except StorageError:
            self._unsettled.update(add, remove)
            raise
        self._stored.update(add)
        self._progress.notify()

    async def _take_news(self) -> bool:
        """Return whether more may be waiting."""
        found = await self._storage.take_news(self._services.process)
        if found is None:  # A peer took this process for dead.
            self._start_again()
            await anyio.sleep(_PAUSE_AFTER_FAILURE)
            return True
        for key in dict.fromkeys(news.key for news in found):
            for watch in self._watches.get(to_path(key), ()):
                watch.wake()
        await self._tell_scopes(found)
        return len(found) == NEWS_PER_READ

    async def _tell_scopes(self, found: list[News]) -> None:
        """A scope costs its news times its feeds, so a costly one goes last and lets others run."""
        of_scope: dict[str, list[News]] = {}
        for news in dict.fromkeys(found):
            if news.kind is not NewsKind.STEP:
                of_scope.setdefault(scope_path(news.key), []).append(news)
        scopes = [(list(self._watches.get(path, ())), news) for path, news in of_scope.items()]
        told = 0
        for watches, all_news in sorted(scopes, key=lambda each: len(each[0]) * len(each[1])):
            for watch in watches:
                if told >= _TOLD_AT_ONCE:
                    told = 0
                    await anyio.lowlevel.checkpoint()
                for news in all_news:
                    watch.hear(news)
                told += len(all_news)
