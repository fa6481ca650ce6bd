"""What a named schedule needs of storage."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol


class Lease(Protocol):
    # Recorded as the last tick, before anyone else can have the lease.
    done_through: float | None


class Leases(Protocol):
    """Either method may raise `StorageError`. Ticks are Unix times."""

    def hold(
        self, name: str, tick: float | None = None
    ) -> AbstractAsyncContextManager[Lease | None]:
        """Give None if the lease is held, or if `tick` is not past the last. It is recorded."""

    async def last_tick(self, name: str) -> float | None: ...
