"""Snapshots of the pool."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from runtime.values.model import Endpoint


@dataclass(frozen=True, slots=True)
class WorkStatistics:
    """Work running and waiting now, and totals.

    `waited` is the seconds that the `started` tasks spent waiting. `throttled` counts 429s.
    """

    running: int
    waiting: int
    started: int
    waited: float
    throttled: int


@dataclass(frozen=True, slots=True)
class PoolStatistics(WorkStatistics):
    """The whole pool, and the tenants and endpoints present now, each counted since it arrived."""

    tenants: Mapping[str, WorkStatistics]
    endpoints: Mapping[Endpoint, WorkStatistics]


def with_queue(pool: PoolStatistics, queue: PoolStatistics) -> PoolStatistics:
    """Add the waiting done in `queue`, which work passes on its way to the pool."""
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
