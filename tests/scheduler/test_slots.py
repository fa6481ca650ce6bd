import asyncio
import random

import anyio
import pytest

from runtime.errors import InvalidInputError
from runtime.scheduler.slots import Slots
from runtime.values.limits import Limits, RateLimit
from tests.scheduler.simulation import A

pytestmark = pytest.mark.anyio

ME = {"tenant": "t", "user": "u"}


def empty(slots):
    seen = slots.statistics()
    return not (seen.running or seen.waiting or seen.tenants or seen.endpoints)


async def test_cancelling_at_any_point_leaks_no_slot():
    slots, rng = Slots(Limits(max_concurrency=3)), random.Random(0)
    scopes = [anyio.CancelScope() for _ in range(300)]

    async def work(scope):
        with scope:
            async with slots.hold(tenant=rng.choice("abc"), user="u", endpoint=A):
                await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        for scope in scopes:
            group.start_soon(work, scope)
        for scope in rng.sample(scopes, len(scopes)):
            scope.cancel()
            await anyio.lowlevel.checkpoint()
    assert 3 < slots.statistics().started < 300
    assert empty(slots)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("order", ["cancel release", "release cancel", "release run cancel"])
async def test_a_native_cancel_that_races_a_grant_leaks_no_slot(order):
    slots = Slots(Limits(max_concurrency=1))

    async def work():
        async with slots.hold(**ME):
            await anyio.sleep_forever()

    first = await slots.hold(**ME).__aenter__()
    task = asyncio.create_task(work())
    await anyio.wait_all_tasks_blocked()
    for step in order.split():
        if step == "run":
            await asyncio.sleep(0)
        else:
            {"cancel": task.cancel, "release": first.release}[step]()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert empty(slots)


async def test_the_timer_starts_paced_work_even_if_it_began_later():
    slots, done = Slots(Limits()), anyio.Event()
    claim = {"endpoint": A, "rate_limit": RateLimit(requests_per_minute=6000), **ME}
    for _ in range(3):
        slots.hold(**claim).request(lambda slot: slot.release())
    slots.hold(**claim).request(lambda slot: done.set())
    async with anyio.create_task_group() as group:
        group.start_soon(slots.run)
        with anyio.fail_after(30):
            await done.wait()
        group.cancel_scope.cancel()


async def test_queued_callbacks_run_in_order_with_no_task_and_no_recursion():
    slots, order = Slots(Limits(max_concurrency=1)), []

    def queue(n):
        def granted(slot):
            order.append(n)
            slot.release()
            if n == 0:
                queue("asked while the slot was free")

        slot = slots.hold(**ME)
        slot.request(granted)
        return slot

    async with slots.hold(**ME):
        queued = [queue(n) for n in range(3000)]
        queued[-1].release()
    assert order == [*range(2999), "asked while the slot was free"]
    assert empty(slots)


async def test_misuse_is_refused_and_harms_nothing():
    slots = Slots(Limits())
    with pytest.raises(InvalidInputError, match="high, medium, low, idle"):
        slots.hold(priority="urgent", **ME)
    with pytest.raises(InvalidInputError, match="tokens"):
        slots.hold(tokens=-1, **ME)
    async with slots.hold(**ME) as slot:
        slot.release()
    with pytest.raises(RuntimeError, match="not held"):
        slot.used(1)
    with pytest.raises(RuntimeError, match="used once"):
        slot.request(print)
    assert empty(slots)
