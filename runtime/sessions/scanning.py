"""Walk over sessions across scopes. This is for operators' jobs, and never for a request."""

from collections import deque
from typing import Self

from runtime.sessions.registry import SessionRegistry
from runtime.storage.base import Scan
from runtime.storage.writes import Delete
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord


class SessionPages:
    """Pages in order of key. No cursor stays open, so sessions can change meanwhile."""

    def __init__(self, registry: SessionRegistry, scan: Scan) -> None:
        self._registry = registry
        self._scan = scan

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[SessionRecord]:
        page = await self._registry.storage.scan(self._scan)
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


async def erase(registry: SessionRegistry, owner: tuple[str, ...]) -> int:
    """Delete every session of a tenant, or of a tenant's user. Return how many there were."""
    registry.check_thread()
    # A first message that is still queued has no row for the scan to find.
    await registry.commits.flush()
    erased = 0
    async for page in SessionPages(registry, Scan(owner, limit=100)):
        erased += sum(await registry.submit_all([Delete(session.key) for session in page]))
    await registry.storage.scrub()
    return erased
