"""Snapshots of how much work is running and waiting."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from runtime.values.model import Endpoint


@dataclass(frozen=True, slots=True)
class WorkStatistics:
    """Counts of the work of a pool, a tenant or an endpoint.

    `running` is the work that holds a slot now, and `waiting` is the work that is queued for one.
    The others are totals: `started` counts the slots given out, `waited` is the seconds that this
    work spent queued, and `throttled` counts 429s.
    """

    running: int
    waiting: int
    started: int
    waited: float
    throttled: int


@dataclass(frozen=True, slots=True)
class PoolStatistics(WorkStatistics):
    """The counts for a whole pool, and for each tenant and endpoint that has work now.

    An entry of `tenants` or `endpoints` is dropped once it has no work and no limit left to wait
    out. Its totals start again from zero when it returns.
    """

    tenants: Mapping[str, WorkStatistics]
    endpoints: Mapping[Endpoint, WorkStatistics]


def with_queue(pool: PoolStatistics, queue: PoolStatistics) -> PoolStatistics:
    """Add to `pool` the waiting done in `queue`, which work passes before it asks for a slot."""
    tenants = dict(pool.tenants)
    for name, ahead in queue.tenants.items():
        own = tenants.get(name, WorkStatistics(0, 0, 0, 0.0, 0))
        tenants[name] = replace(
            own, waiting=own.waiting + ahead.waiting, waited=own.waited + ahead.waited
        )
    return replace(
        pool,
        waiting=pool.waiting + queue.waiting,
        waited=pool.waited + queue.waited,
        tenants=MappingProxyType(tenants),
    )
