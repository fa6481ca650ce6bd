"""What the cache holds, and when it can be trusted."""

from copy import deepcopy

import pytest

from runtime import Agent, Limits, SessionKey, open_runtime
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import call, session, texts

pytestmark = pytest.mark.trio


def cached(rt, tenant):
    cache = rt._parts.registry.cache
    return [n for n in range(50) if SessionKey(tenant, "u1", "default", f"c{n}") in cache]


async def test_idle_sessions_are_bounded_in_bytes_and_a_heavy_tenant_evicts_its_own():
    model, limits = ScriptedModel("ok"), Limits(max_cache_bytes=100_000)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        await session(rt, "c0", "quiet").send("hello")
        for number in range(50):
            await session(rt, f"c{number}", "heavy").send("x" * 10_000)
            assert rt.statistics().registry.cache_bytes <= 100_000
        assert (cached(rt, "quiet"), cached(rt, "heavy")) == ([0], list(range(41, 50)))


async def test_a_session_too_large_to_keep_evicts_nobody_and_forgets_nothing():
    async def dump() -> str:
        return "x" * 15_000

    model, limits = ScriptedModel([call("dump"), "a1", "a2"]), Limits(max_cache_bytes=100_000)
    async with open_runtime(Agent(model, tools=[dump]), storage="memory://", limits=limits) as rt:
        await session(rt).send("q1")
        assert rt.statistics().registry.cache_bytes == 0
        await session(rt).send("q2")
    assert texts(model.prompts[-1]) == ["q1", "", "x" * 15_000, "a1", "q2"]


@pytest.mark.parametrize("lost", [1, 2])
@pytest.mark.parametrize("written_since", [0, 1, 2, 3])
async def test_after_a_failover_a_prompt_holds_what_storage_has(lost, written_since):
    storage, model = MemoryStorage(), ScriptedModel("ok")
    async with (
        open_runtime(Agent(model), storage=storage) as one,
        open_runtime(Agent(model), storage=storage) as two,
    ):
        await session(one).send("hello")
        replica = deepcopy(vars(storage))
        for text in ("to Oslo", "yes")[:lost]:
            await session(one).send(text)
        vars(storage).update(replica)
        for text in ("to Bergen", "yes", "thanks")[:written_since]:
            await session(two).send(text)
        await session(one).send("where to?")
        assert texts(model.prompts[-1]) == texts(await session(one).history())[:-1]


async def test_catching_up_with_another_process_reads_one_turn_more_than_is_new():
    class Counted(MemoryStorage):
        async def turns(self, *span):
            spans.append(span[1:3])
            return await super().turns(*span)

    storage, agent, spans = Counted(), Agent(ScriptedModel("ok")), []
    async with (
        open_runtime(agent, storage=storage) as one,
        open_runtime(agent, storage=storage) as two,
    ):
        for rt in (one, one, one, two):
            await session(rt).send("q")
        spans.clear()
        for _ in range(2):
            await session(one).send("q")
    assert spans == [(3, 4)]
