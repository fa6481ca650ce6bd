"""The actor that deletes sessions which have been idle too long."""

import logging
from datetime import timedelta

from runtime.actors.actor import Actor
from runtime.errors import StorageError
from runtime.sessions.scanning import SessionPages
from runtime.sessions.services import Services
from runtime.storage.base import Scan
from runtime.storage.session_writes import Delete
from runtime.values.records import now

logger = logging.getLogger("runtime")

_MAX_INTERVAL = 3600.0
# Delete a few at a time, so that turns' commits do not wait behind a long transaction.
_AT_ONCE = 50


class Retention(Actor[None, None]):
    """Each process deletes once when it starts. After that, they share one named schedule."""

    def __init__(self, services: Services, age: timedelta) -> None:
        self._services = services
        self._age = age

    async def on_start(self) -> None:
        # A process that lives for less than the interval would otherwise delete nothing.
        self.ref.tell_nowait(None)
        age = self._age.total_seconds()
        # The age is in the name, or a process with a longer one could take every tick.
        self.ref.every(min(max(age / 10, 1), _MAX_INTERVAL), None, name=f"runtime.retention:{age}")

    async def receive(self, tick: None) -> None:
        services = self._services
        before = max(now() - self._age // timedelta(microseconds=1), 0)
        try:
            async for page in SessionPages(services, Scan(limit=_AT_ONCE, idle_before=before)):
                if not self.ref.running:
                    return
                # The write checks again, since a message may have come after the scan.
                await services.submit_all([Delete(each.key, before) for each in page])
        except StorageError as error:
            logger.warning("Idle sessions could not be deleted: %s", error)
