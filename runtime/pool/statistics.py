"""Snapshots of the pool."""

from collections.abc import Mapping
from dataclasses import dataclass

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
