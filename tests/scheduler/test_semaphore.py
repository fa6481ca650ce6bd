import random

import pytest

from runtime.scheduler.backlog import RequestState
from runtime.scheduler.semaphore import FairSemaphore
from runtime.values.limits import Limits, Priority, TenantLimit

pytestmark = pytest.mark.trio


def served_order(asks, clock, **limits):
    """Queue the (tenant, user, priority) asks behind one holder. Each then holds for a second."""
    semaphore = FairSemaphore(1, Limits(**limits))
    holder = semaphore.request("first", "u", Priority.MEDIUM, None)
    order = []
    requests = [semaphore.request(*ask, lambda n=n: order.append(n)) for n, ask in enumerate(asks)]
    for _ in asks:
        clock.jump(1)
        semaphore.release(holder)
        holder = requests[order[-1]]
    return [asks[n] for n in order]


async def test_tenants_hold_it_in_proportion_to_their_weights(mock_clock):
    asks = [(tenant, "u", Priority.MEDIUM) for tenant in "ab" for _ in range(40)]
    order = served_order(asks, mock_clock, tenants={"b": TenantLimit(weight=3)})
    assert [ask[0] for ask in order[:40]].count("b") == pytest.approx(30, abs=1)


async def test_priorities_go_in_order_and_users_in_rotation(mock_clock):
    idle, low = ("other", "u", Priority.IDLE), ("t", "u", Priority.LOW)
    ann, bob = ("t", "ann", Priority.HIGH), ("t", "bob", Priority.HIGH)
    assert served_order([idle, low, ann, ann, bob], mock_clock) == [ann, bob, ann, low, idle]


async def test_any_order_of_releases_keeps_it_full_and_leaves_nothing_behind():
    semaphore, rng, requests = FairSemaphore(2, Limits()), random.Random(0), []
    for step in range(3000):
        if step < 2000 and rng.random() < 0.55:
            priority = rng.choice(list(Priority))
            requests.append(semaphore.request(rng.choice("abc"), rng.choice("uv"), priority, None))
        elif requests:
            semaphore.release(requests.pop(rng.randrange(len(requests))))
        holders = sum(request.state is RequestState.RUNNING for request in requests)
        assert holders == min(2, len(requests))
    assert not requests
    assert not semaphore._tenants
