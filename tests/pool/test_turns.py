"""Fairness and rate limits as real turns meet them, on a virtual clock."""

import pytest
import trio

from runtime import Agent, Limits, ModelError, RateLimit, open_pool, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import session
from tests.pool.tasks import call_shared, shared
from tests.pool.test_pool import bucket

pytestmark = pytest.mark.trio
TWENTY = Limits(max_concurrency=20)


async def test_a_flood_delays_another_tenant_by_one_call_at_most(autojump_clock):
    model = ScriptedModel("ok", delay=0.2)
    async with open_runtime(Agent(model), storage="memory://", limits=TWENTY) as rt:
        flood = [await session(rt, str(n), "flood").start("Hi") for n in range(500)]
        await trio.sleep(1.01)
        await session(rt, tenant="quiet").send("Hi")
        assert trio.current_time() <= 1.01 + 0.2 + 0.2
        for turn in flood:
            await turn.result()
        assert trio.current_time() <= 1.2 * 5


@pytest.mark.parametrize("limit", [RateLimit(requests_per_minute=600), None], ids=["set", "unset"])
@pytest.mark.slow
async def test_a_thousand_turns_complete_against_an_enforced_rate(autojump_clock, limit):
    wait, refusals = bucket(10, 1), []

    def server(prompt):
        if seconds := wait(trio.current_time()):
            refusals.append(seconds)
            return ModelError("429", kind="rate_limit", retry_after=seconds)
        return [0.2, "ok"]

    model = ScriptedModel(server, delay=0.01, max_retries=2, rate_limit=limit)
    async with open_runtime(Agent(model), storage="memory://") as rt:
        turns = [await session(rt, str(n), f"t{n % 3}").start("Hi") for n in range(1000)]
        assert {(await turn.result()).text for turn in turns} == {"ok"}
    assert len(refusals) < 10 if limit else refusals


@pytest.mark.parametrize("step", [[1e6], ModelError("429", kind="rate_limit", retry_after=60)])
async def test_a_hung_or_throttled_endpoint_delays_no_other(autojump_clock, step):
    cap = RateLimit(max_in_flight=10)
    bad = Agent(ScriptedModel(lambda _: step, name="bad", max_retries=9, rate_limit=cap))
    good = Agent(ScriptedModel("ok", delay=0.2))
    async with open_runtime(good, storage="memory://", limits=TWENTY) as rt:
        for n in range(100):
            await session(rt, f"bad{n}").start("Hi", agent=bad)
        await trio.sleep(1)
        for turn in [await session(rt, f"good{n}").start("Hi") for n in range(10)]:
            await turn.result()
        assert trio.current_time() == pytest.approx(1.2)
        assert rt.pool.statistics().waiting >= 90


async def send(rt, name):
    return (await session(rt, name).send("Hi")).text


async def read_text(rt, name):
    async with session(rt, name).stream("Hi") as turn:
        return "".join([piece async for piece in turn.text()])


async def read_events(rt, name):
    turn = await session(rt, name).start("Hi")
    return [event async for event in turn][-1].reply.text


async def complete(rt, name):
    scope = rt.scope(tenant="acme", user=name)
    return (await scope.complete([{"role": "user", "content": "Hi"}])).text


@pytest.mark.parametrize("talk", [send, read_text, read_events, complete])
async def test_a_task_gives_up_its_slot_only_while_it_awaits_a_reply(autojump_clock, talk):
    async def talk_then_work(name):
        text = await talk(rt, name)
        await trio.sleep(10)
        return text

    shared["f"] = talk_then_work
    agent = Agent(ScriptedModel(lambda _: [1.0, "o", 1.0, "k"]))
    async with open_runtime(agent, storage="memory://", limits=Limits(max_concurrency=1)) as rt:
        calls = [call_shared("f", name) for name in "abc"]
        assert await rt.pool.run_group(calls, timeout=99) == ["ok"] * 3
        assert (trio.current_time(), rt.pool.statistics().running) == (3 * 12, 0)


async def test_a_task_of_another_pool_keeps_its_slot_during_a_turn(autojump_clock):
    async with (
        open_runtime(Agent(ScriptedModel("ok", delay=1)), storage="memory://") as rt,
        open_pool(Limits(max_concurrency=1)) as pool,
    ):
        shared["f"] = lambda name: send(rt, name)
        await pool.run_group([call_shared("f", name) for name in "abc"])
        assert trio.current_time() == 3
