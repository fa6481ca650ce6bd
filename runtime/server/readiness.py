"""Whether the storage can be read and written, found by one check that many probes share."""

import math

import anyio

from runtime import Runtime, Scope
from runtime.server.replies import log

_TIME_LIMIT = 1.0
_CACHE_SECONDS = 1.0


class StorageCheck:
    """One read of the storage and one write, whose result is kept for a second.

    `run` has a task of its own, because a call in a thread cannot be cancelled and a probe must
    still answer in time.
    """

    def __init__(self) -> None:
        self._deadline = anyio.current_time() + _TIME_LIMIT
        # A check is never stale while it runs, so calls do not pile up behind one that hangs.
        self._expiry = math.inf
        self._ended = anyio.Event()
        self._has_passed = False

    @property
    def is_stale(self) -> bool:
        return anyio.current_time() >= self._expiry

    async def run(self, runtime: Runtime, scope: Scope) -> None:
        try:
            with anyio.move_on_at(self._deadline):
                await scope.sessions(limit=1)
                await runtime.check_storage()
                self._has_passed = anyio.current_time() < self._deadline
        except Exception as error:
            log.warning("Not ready: %s", error)
        self._expiry = anyio.current_time() + _CACHE_SECONDS
        self._ended.set()

    async def passes(self) -> bool:
        with anyio.move_on_at(self._deadline):
            await self._ended.wait()
        return self._has_passed
