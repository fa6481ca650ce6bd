"""Find the sessions that need a background job, so that no tenant waits for another's.

A sweep goes through the tenants in order, and starts a *visit* to each: a task that pages through
that tenant's sessions and runs their jobs. The sweep waits for no visit. So a tenant whose jobs are
slow, or held by its rate limit, keeps only its own visit busy. Later sweeps begin on time, and pass
over a tenant whose visit is still under way.

The visits divide `at_once` jobs equally, but each may always have one.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import groupby
from math import inf
from typing import Generic

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.jobs.queue import JobQueue, R
from runtime.sessions.services import Services
from runtime.storage.base import Scan
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

MAX_VISITS = 100
PAGE = 50


class SessionSweep(Generic[R]):
    """`select(sessions, is_first)` returns the requests for those of a page that need work.

    `is_first` holds until a visit has got to the end of their tenant. `behind` is as in `Scan`.
    `size` bounds the cost of one sweep: it takes in that many tenants, and that many sessions
    beyond each one's first page. The next sweep goes on from where it stopped.
    """

    def __init__(
        self,
        services: Services,
        queue: JobQueue[R],
        select: Callable[[Sequence[SessionRecord], bool], Awaitable[Sequence[R]]],
        *,
        at_once: int,
        behind: bool = False,
        size: float = inf,
    ) -> None:
        self._services = services
        self._queue = queue
        self._select = select
        self._at_once = at_once
        self._scan = Scan(limit=PAGE, behind=behind)
        self._size = self._sessions_left = size
        self._visiting: set[str] = set()
        self._visit_ended = Wakeup()
        self._last_tenant: str | None = None
        # Where visits stopped for lack of `size`. A round that misses a tenant forgets its place.
        self._stopped_at: dict[str, SessionKey] = {}
        self._missed: set[str] = set()
        self._is_first_round = True
        self._first_visit_unfinished: set[str] = set()

    async def run(self) -> None:
        tenants_left = self._sessions_left = self._size
        while tenants_left > 0:
            scan = self._scan._replace(after_tenant=self._last_tenant)
            page = await self._services.reader(()).scan(scan)
            for tenant, group in groupby(page, lambda session: session.key.tenant):
                sessions = list(group)
                has_more = len(page) == PAGE and sessions[-1] is page[-1]
                await self._start_visit(tenant, sessions, has_more)
                self._last_tenant = tenant
                tenants_left -= 1
            if len(page) < PAGE:
                self._end_round()
                return

    def _end_round(self) -> None:
        for tenant in self._missed:
            self._stopped_at.pop(tenant, None)
        self._missed = set(self._stopped_at)
        self._last_tenant, self._is_first_round = None, False

    async def _start_visit(self, tenant: str, page: list[SessionRecord], has_more: bool) -> None:
        self._missed.discard(tenant)
        if tenant in self._visiting:
            return
        while len(self._visiting) >= MAX_VISITS:
            await self._visit_ended.wait()
        self._visiting.add(tenant)
        if self._is_first_round:
            self._first_visit_unfinished.add(tenant)
        self._queue.start_sweep_task(partial(self._visit, tenant, page, has_more))

    async def _visit(self, tenant: str, page: list[SessionRecord], has_more: bool) -> None:
        is_first = tenant in self._first_visit_unfinished
        try:
            if (stopped_at := self._stopped_at.pop(tenant, None)) is not None:
                page, has_more = await self._read_page(stopped_at)
            while True:
                await self._work_through(await self._select(page, is_first))
                if not has_more:
                    self._first_visit_unfinished.discard(tenant)
                    return
                if self._sessions_left <= 0:
                    self._stopped_at[tenant] = page[-1].key
                    return
                self._sessions_left -= PAGE
                page, has_more = await self._read_page(page[-1].key)
        finally:
            self._visiting.remove(tenant)
            self._visit_ended.notify()

    async def _read_page(self, after: SessionKey) -> tuple[list[SessionRecord], bool]:
        scan = self._scan._replace(owner=(after.tenant,), after=after)
        page = await self._services.reader(scan.owner).scan(scan)
        return page, len(page) == PAGE

    async def _work_through(self, requests: Sequence[R]) -> None:
        running, job_ended = 0, Wakeup()

        async def wait_for(ended: anyio.Event) -> None:
            nonlocal running
            await ended.wait()
            running -= 1
            job_ended.notify()

        async with anyio.create_task_group() as tasks:
            for request in requests:
                while running >= max(self._at_once // len(self._visiting), 1):
                    await job_ended.wait()
                if ended := self._queue.offer(request):
                    running += 1
                    tasks.start_soon(wait_for, ended)
