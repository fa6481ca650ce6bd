import anyio
import pytest

from runtime import (
    Agent,
    InvalidInputError,
    Limits,
    ModelError,
    OverloadedError,
    SessionBusyError,
    open_runtime,
)
from runtime.testing import ScriptedModel
from tests.kit import session, statuses

pytestmark = pytest.mark.anyio


def stalled(**limits):
    model = ScriptedModel(lambda prompt: [anyio.Event()])
    limits = Limits(shutdown_grace=0, **limits)
    return open_runtime(Agent(model), storage="memory://", limits=limits)


async def test_calls_past_max_concurrency_wait():
    go = anyio.Event()
    model = ScriptedModel(lambda prompt: [go, "a"])
    limits = Limits(max_concurrency=3)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        turns = [await session(rt, f"c{n}").start("q") for n in range(10)]
        await anyio.wait_all_tasks_blocked()
        assert (rt.statistics().pool.running, rt.statistics().pool.waiting) == (3, 7)
        go.set()
        assert [(await turn.result()).text for turn in turns] == ["a"] * 10
    assert model.peak == 3


@pytest.mark.parametrize("limits", [{"max_sessions": 2}, {"max_pending": 2, "tenant_share": 1}])
async def test_a_full_runtime_refuses_and_stores_nothing_until_there_is_room(limits):
    async with stalled(**limits) as rt:
        turn, _ = [await session(rt, name).start("q") for name in "ab"]
        with pytest.raises(OverloadedError, match=next(iter(limits))) as refusal:
            await session(rt, "c", tenant="other").start("q")
        assert refusal.value.retry_after > 0
        assert await rt.scope("other", "u1").sessions() == []
        await turn.cancel()
        await session(rt, "c", tenant="other").start("q")


async def test_a_tenant_gets_its_share_of_what_the_others_leave_free():
    async def fill(tenant):
        for count in range(100):
            try:
                await session(rt, f"c{count}", tenant).start("q")
            except OverloadedError:
                return count
        return None

    async with stalled(max_pending=64) as rt:
        assert [await fill(tenant) for tenant in "abcde"] == [48, 12, 3, 1, 0]


async def test_a_session_has_a_bounded_queue():
    async with stalled(max_pending_per_session=2) as rt:
        await session(rt).start("q1")
        await session(rt).start("q2")
        with pytest.raises(SessionBusyError):
            await session(rt).start("q3")
        assert await statuses(session(rt)) == ["running", "queued"]


async def test_message_size_is_counted_in_bytes():
    async with stalled(max_message_bytes=6) as rt:
        await session(rt).start("订单")
        with pytest.raises(InvalidInputError, match="max_message_bytes"):
            await session(rt).start("订单a")


async def test_a_reply_past_its_limit_fails_the_turn():
    model = ScriptedModel([["abc", "def"], ["abc", "def", "g"]], max_retries=3)
    limits = Limits(max_reply_bytes=6)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        await session(rt).send("q1")
        with pytest.raises(ModelError, match="max_reply_bytes"):
            await session(rt).send("q2")
        assert await statuses(session(rt)) == ["completed", "failed"]


@pytest.mark.parametrize("limits", [{"max_sessions": 0}, {"tenant_share": 2}, {"max_sesions": 1}])
def test_a_wrong_limit_is_named(limits):
    with pytest.raises(InvalidInputError, match=next(iter(limits))):
        Limits(**limits)


async def test_priority_orders_a_tenants_waiting_turns():
    go = anyio.Event()
    model = ScriptedModel(lambda prompt: [go, "a"])
    limits = Limits(max_concurrency=1)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        for priority in ("medium", "idle", "low", "high"):
            await session(rt, priority).start(priority, priority=priority)
            await anyio.wait_all_tasks_blocked()
        with pytest.raises(InvalidInputError, match="high, medium"):
            await session(rt).start("q", priority="urgent")
        go.set()
    assert [each.messages[0].text for each in model.prompts] == ["medium", "high", "low", "idle"]
