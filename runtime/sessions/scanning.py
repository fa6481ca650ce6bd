"""Walk over sessions across scopes. This is for operators' jobs, and never for a request."""

from collections import deque
from typing import Self

from runtime.sessions.services import Services
from runtime.storage.base import Scan
from runtime.storage.session_writes import Delete
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord


class SessionPages:
    """Pages in order of key. No cursor stays open, so sessions can change meanwhile."""

    def __init__(self, services: Services, scan: Scan) -> None:
        self._services = services
        self._scan = scan

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[SessionRecord]:
        page = await self._services.storage.scan(self._scan)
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


async def erase(services: Services, owner: tuple[str, ...]) -> int:
    """Delete every session of a tenant, or of a tenant's user. Return how many there were."""
    services.check_thread()
    # A first message that is still queued has no row for the scan to find.
    await services.commits.flush()
    erased = 0
    async for page in SessionPages(services, Scan(owner, limit=100)):
        erased += sum(await services.submit_all([Delete(session.key) for session in page]))
    await services.storage.scrub()
    return erased
