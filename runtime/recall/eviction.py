"""Which indexes leave memory when there are too many."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Held(NamedTuple):
    tenant: str
    weight: int
    in_use: bool


def to_evict(held: Sequence[Held], limit: int) -> list[int]:
    """Return positions in `held`, which lists the least recently used first.

    Room is made by the tenant that holds the most. One index that exceeds `limit` by itself is kept
    as well, and does not count against it.
    """
    oversized = [at for at, each in enumerate(held) if each.weight > limit]
    evicted = [at for at in oversized[:-1] if not held[at].in_use]
    weights: Counter[str] = Counter()
    idle: dict[str, list[int]] = {}
    for at, (tenant, weight, in_use) in enumerate(held):
        if weight <= limit:
            weights[tenant] += weight
            if not in_use:
                idle.setdefault(tenant, []).append(at)
    excess = weights.total() - limit
    while excess > 0 and idle:
        tenant = max(idle, key=lambda each: (weights[each], -idle[each][0]))
        evicted.append(at := idle[tenant].pop(0))
        weights[tenant] -= held[at].weight
        excess -= held[at].weight
        if not idle[tenant]:
            del idle[tenant]
    return evicted
