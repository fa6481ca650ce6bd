"""`Limits(tenants=function)`. Time is virtual, except where a thread must run."""

import threading

import anyio
import pytest
import trio.testing

from runtime import (
    Agent,
    InvalidInputError,
    Limits,
    OverloadedError,
    Quota,
    QuotaExceededError,
    TenantLimit,
    open_runtime,
)
from runtime.scheduler.plans import MAX_AGE, PATIENCE, RETRY_AFTER, TIMEOUT, open_plans
from runtime.scheduler.slots import Slots
from runtime.testing import ScriptedModel
from runtime.values.model import Endpoint
from tests.kit import session, texts

NOTHING = TenantLimit(quota=Quota(tokens=0, per="day"))


def in_virtual_time(test):
    def run():
        trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))

    return run


def planned(plan_of, script=None, storage="memory://", **limits):
    limits = Limits(tenants=plan_of, **limits)
    return open_runtime(Agent(ScriptedModel(script)), storage=storage, limits=limits)


@in_virtual_time
async def test_a_plan_changes_with_no_restart_and_is_asked_for_once_in_a_while():
    plans, asked = {"acme": NOTHING}, []

    async def plan_of(tenant):
        asked.append(tenant)
        return plans.get(tenant)

    async with planned(plan_of) as rt:
        assert rt.limits.tenants is plan_of
        for _ in range(2):
            with pytest.raises(QuotaExceededError):
                await session(rt).send("Hi")
            plans.clear()
        await anyio.sleep(MAX_AGE)
        await session(rt).send("Hi")
        assert await rt.quota("acme") is None
    assert asked == ["acme", "acme"]


@in_virtual_time
async def test_a_new_plan_frees_the_calls_that_already_wait():
    plans, go = {"acme": TenantLimit(max_in_flight=1)}, anyio.Event()

    async def plan_of(tenant):
        return plans[tenant]

    async with planned(plan_of, lambda _: [go, "Ok"]) as rt:
        for name in "abc":
            await session(rt, name).start("Hi")
        await anyio.sleep(MAX_AGE)
        before, plans["acme"] = rt.statistics().pool.running, TenantLimit(max_in_flight=3)
        await session(rt, "d").start("Hi")
        await anyio.sleep(1)
        after = rt.statistics().pool
        go.set()
    assert (before, after.running, after.waiting) == (1, 3, 1)


@in_virtual_time
async def test_a_hanging_lookup_holds_up_its_own_tenant_alone():
    async def plan_of(tenant):
        if tenant == "stuck":
            await anyio.sleep_forever()

    async def refused(name):
        with pytest.raises(OverloadedError, match="could not be looked up"):
            await session(rt, name, "stuck").send("Hi")

    async with planned(plan_of, max_concurrency=1, max_pending=2) as rt:
        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            for name in "aabc":
                tasks.start_soon(refused, name)
            await anyio.sleep(1)
            await session(rt).send("Hi")
            assert anyio.current_time() - began < 2
        assert anyio.current_time() - began == TIMEOUT
        assert await session(rt, "a", "stuck").history() == []


@in_virtual_time
async def test_an_old_answer_stands_while_lookups_fail():
    answers = [NOTHING]

    async def plan_of(tenant):
        return answers.pop() if answers else await anyio.sleep_forever()

    waits = []
    async with planned(plan_of) as rt:
        for _ in range(3):
            began = anyio.current_time()
            with pytest.raises(QuotaExceededError):
                await session(rt).send("Hi")
            waits.append(anyio.current_time() - began)
            await anyio.sleep(MAX_AGE + TIMEOUT)
    assert waits == [0, PATIENCE, 0]


@in_virtual_time
async def test_a_tenant_recovers_from_an_error_and_from_a_wrong_answer():
    answers = [None, "gold", KeyError("secret")]

    async def plan_of(tenant):
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return answer

    async with planned(plan_of) as rt:
        for _ in range(2):
            with pytest.raises(OverloadedError) as caught:
                await session(rt).send("Hi")
            assert "secret" not in str(caught.value)
            await anyio.sleep(RETRY_AFTER)
        await session(rt).send("Hi")


@in_virtual_time
async def test_calls_that_no_admission_preceded_wait_for_the_first_answer():
    async def plan_of(tenant):
        await anyio.sleep(2)
        return TenantLimit(max_in_flight=1)

    async with open_plans(Limits(tenants=plan_of)) as limits:
        slots, granted = Slots(limits), []
        for _ in range(3):
            slots.hold(tenant="acme", user="u", endpoint=Endpoint("", "m")).request(granted.append)
        before = len(granted)
        await anyio.sleep(3)
    assert (before, len(granted)) == (0, 1)


@pytest.mark.anyio
async def test_turns_keep_the_order_of_their_calls_across_a_lookup(storage):
    answered = anyio.Event()

    async def plan_of(tenant):
        await answered.wait()
        return TenantLimit(user_quota=Quota(tokens=10**6, per="day"))

    async with planned(plan_of, storage=storage) as rt:
        async with anyio.create_task_group() as tasks:
            for number in range(10):
                tasks.start_soon(session(rt).send, str(number))
                if number == 5:
                    answered.set()
                await anyio.wait_all_tasks_blocked()
        assert texts(await session(rt).history())[::2] == list("0123456789")


@pytest.mark.anyio
async def test_a_sync_function_that_blocks_holds_up_neither_others_nor_the_close():
    entered, release = threading.Event(), threading.Event()

    def plan_of(tenant):
        if tenant == "stuck":
            entered.set()
            release.wait()
        return NOTHING

    try:
        async with planned(plan_of) as rt, anyio.create_task_group() as tasks:
            tasks.start_soon(session(rt, tenant="stuck").send, "Hi")
            await anyio.to_thread.run_sync(entered.wait)
            with pytest.raises(QuotaExceededError):
                await session(rt).send("Hi")
            tasks.cancel_scope.cancel()
    finally:
        release.set()


@pytest.mark.parametrize("tenants", [lambda: None, "acme", {"acme": 1}])
def test_wrong_tenants_are_refused(tenants):
    with pytest.raises(InvalidInputError, match="tenants"):
        Limits(tenants=tenants)
