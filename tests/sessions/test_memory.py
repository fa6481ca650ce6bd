from itertools import pairwise

import pytest

from runtime import (
    Agent,
    InvalidInputError,
    Limits,
    ModelError,
    RollingSummary,
    SlidingWindow,
    TokenBudget,
    open_runtime,
)
from runtime.memory.budget import estimate_tokens
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session, statuses, texts

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_the_window_moves_in_steps_and_eviction_does_not_disturb_it(storage):
    model, other = ScriptedModel(), Agent(ScriptedModel())
    limits = Limits(max_sessions=1)
    async with open_runtime(Agent(model, system="S"), storage=storage, limits=limits) as rt:
        for evicted in (False, True):
            for number in range(80):
                await session(rt, f"{evicted}").send(f"q{number}")
                if evicted:
                    await session(rt, "other").send("q", agent=other)
        assert len(await session(rt, "True").history()) == 160
    kept, reloaded = model.prompts[:80], model.prompts[80:]
    assert kept == reloaded
    verbatim = [len(prompt.messages) - 2 for prompt in kept]
    assert verbatim == [*range(0, 29, 2), *[20, 22, 24, 26, 28] * 13]
    assert sum(a.messages[:2] != b.messages[:2] for a, b in pairwise(kept)) == 13


async def test_a_turn_adopts_a_question_that_was_saved_beforehand(storage):
    model = ScriptedModel("a")
    async with open_runtime(Agent(model), storage=storage) as rt:
        chat = session(rt)
        await chat.send("same")
        await chat.append([{"role": "user", "content": "same", "metadata": {"from": "app"}}])
        assert (await chat.send("same", metadata={"trace": 1})).turn == 2
        await chat.append([{"role": "user", "content": "unanswered"}])
        await chat.send("other")
        history = await chat.history()
    assert texts(model.prompts[1]) == ["same", "a", "same"]
    assert texts(model.prompts[2]) == ["same", "a", "same", "a", "unanswered\n\nother"]
    assert history[2].metadata == {"from": "app", "trace": 1}


async def test_appended_messages_come_in_any_order_and_reach_the_next_prompt(storage):
    model = ScriptedModel("r")
    async with open_runtime(Agent(model), storage=storage) as rt:
        chat = session(rt)
        await chat.append([{"role": "assistant", "content": "Welcome"}])
        await chat.send("q")
        for message in dialogue(1):
            await chat.append([message])
        with pytest.raises(InvalidInputError, match=r"messages\[2\]"):
            await chat.append([*dialogue(1), {"role": "user"}])
        await chat.send("q1")
        assert [each.turn for each in await chat.history()] == [1, 2, 2, 3, 3, 4, 4]
    assert texts(model.prompts[-1]) == ["Welcome", "q", "r", "q1", "a1", "q1"]


async def test_a_preview_stores_nothing():
    async with open_runtime(Agent(ScriptedModel(), system="S"), storage="memory://") as rt:
        assert texts(await session(rt).preview("q", instructions="I")) == ["S\n\nI", "q"]
        assert rt.statistics().storage.writes == 0


async def test_a_load_reads_as_much_of_a_long_session_as_of_a_short_one():
    class Counting(MemoryStorage):
        read = 0

        async def turns(self, *span):
            found = await super().turns(*span)
            self.read += len(found)
            return found

    reads = []
    for turns in (50, 5000):
        storage = Counting()
        async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
            await session(rt).append(dialogue(turns))
            await session(rt).send("q")
        reads.append(storage.read)
    assert reads == [45, 45]


@pytest.mark.parametrize("memory", [SlidingWindow(50), RollingSummary()])
async def test_a_budget_holds_and_a_question_past_it_costs_the_session_nothing(memory):
    model = ScriptedModel("a" * 100, max_tokens=200)
    agent = Agent(model, system="S" * 100, memory=memory, budget=TokenBudget(1500, count=len))
    async with open_runtime(agent, storage="memory://") as rt:
        for number in range(20):
            await session(rt).send(f"q{number}")
        before = await session(rt).preview("next")
        with pytest.raises(ModelError, match="TokenBudget") as failure:
            await session(rt).send("x" * 1300)
        with pytest.raises(ModelError, match="TokenBudget"):
            await session(rt).send("x", instructions="x" * 1180)
        await session(rt).send("next")
    assert failure.value.kind == "context_length"
    assert model.prompts[-1].messages == before.messages
    assert 900 < max(len("".join(texts(prompt))) for prompt in model.prompts) <= 1300


@pytest.mark.parametrize("memory", [SlidingWindow(50), RollingSummary()])
async def test_a_prompt_that_the_server_finds_too_long_is_shrunk_a_bounded_number_of_times(memory):
    def small_context(prompt):
        too_long = len("".join(texts(prompt))) > 40
        return ModelError("too long", kind="context_length") if too_long else "ok"

    model = ScriptedModel(small_context)
    async with open_runtime(Agent(model, memory=memory), storage="memory://") as rt:
        await session(rt).append(dialogue(40))
        with pytest.raises(ModelError):
            await session(rt).send("x" * 41)
        assert [len(model.prompts), len(model.prompts[-1].messages)] == [5, 1]
        await session(rt).send("short")
        assert (await statuses(session(rt)))[-2:] == ["failed", "completed"]
    assert texts(model.prompts[-1])[-3:] == ["q40", "a40", "short"]


def test_the_estimate_errs_high_for_chinese():
    assert estimate_tokens("我的订单什么时候发货") > 20
    assert estimate_tokens("When will my order ship?") == 8


async def test_a_blank_placeholder_does_not_answer_a_saved_question(storage):
    model = ScriptedModel("a")
    async with open_runtime(Agent(model), storage=storage) as rt:
        await session(rt).append([{"role": "user", "content": "q"}])
        await session(rt).append([{"role": "assistant", "content": ""}])
        assert texts(await session(rt).preview("q")) == ["q"]
        await session(rt).send("q")
        await session(rt).send("next")
    assert [texts(prompt) for prompt in model.prompts] == [["q"], ["q", "a", "next"]]
