"""Walk over sessions across scopes. This is for operators' jobs, and never for a request."""

from collections import deque
from dataclasses import dataclass
from typing import Self

from runtime.sessions.services import Services
from runtime.storage.base import Scan
from runtime.storage.session_writes import Delete
from runtime.values.events import PendingCall
from runtime.values.keys import SessionKey
from runtime.values.progress import pending_calls
from runtime.values.records import SessionRecord, Unclaimed


class SessionPages:
    """Pages in order of key. No cursor stays open, so sessions can change meanwhile."""

    def __init__(self, services: Services, scan: Scan) -> None:
        self._services = services
        self._scan = scan

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[SessionRecord]:
        page = await self._services.reader(self._scan.owner).scan(self._scan)
        if not page:
            raise StopAsyncIteration
        self._scan = self._scan._replace(after=page[-1].key)
        return page


class SessionKeys:
    def __init__(self, pages: SessionPages) -> None:
        self._pages = pages
        self._keys: deque[SessionKey] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionKey:
        if not self._keys:
            self._keys.extend(session.key for session in await anext(self._pages))
        return self._keys.popleft()


@dataclass(frozen=True, slots=True)
class WaitingTurn:
    """A turn that waits for decisions on `calls`. Attach to it with `Session.turn(number)`."""

    key: SessionKey
    number: int
    calls: tuple[PendingCall, ...]


class WaitingTurns:
    """In order of key. A session has at most one."""

    def __init__(
        self, services: Services, owner: tuple[str, ...], after: SessionKey | None
    ) -> None:
        self._services = services
        self._owner = owner
        self._after = after
        self._page: deque[Unclaimed] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WaitingTurn:
        while True:
            storage, reader = self._services.storage, self._services.reader(self._owner)
            if not self._page:
                self._page.extend(await reader.run(storage.unclaimed, "", self._owner, self._after))
            if not self._page:
                raise StopAsyncIteration
            key, session_id, number, *_ = self._page[0]
            found = await reader.turns(session_id, number, number)
            self._after = self._page.popleft().key
            if found and (calls := pending_calls(found[0])):
                return WaitingTurn(key, number, tuple(calls))


async def erase(services: Services, owner: tuple[str, ...]) -> int:
    """Delete every session of a tenant, or of a tenant's user. Return how many there were."""
    services.check_thread()
    # A first message that is still queued has no row for the scan to find.
    await services.commits.flush(owner)
    erased = 0
    # The second pass finds a fork that was stored behind the scan, before its origin was deleted.
    for _ in range(2):
        async for page in SessionPages(services, Scan(owner, limit=100)):
            erased += sum(await services.submit_all([Delete(session.key) for session in page]))
    await services.resources.meter.erase(owner)
    services.resources.quotas.forget(owner)
    await services.storage.scrub()
    return erased
