"""Sampling options, which are stored with a turn and applied wherever it runs."""

from dataclasses import replace

import pytest

from runtime import Agent, InvalidInputError, Limits, Tool, open_runtime
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import call, session

pytestmark = pytest.mark.trio


def saying(agent, sampling):
    return replace(agent, model=ScriptedModel([sampling["word"]]))


async def test_the_adopting_process_applies_its_own_tune_to_the_stored_options(autojump_clock):
    slow = Agent(ScriptedModel(delay=3600))
    options = {"storage": MemoryStorage(), "resume": True, "limits": Limits(shutdown_grace=0)}
    async with open_runtime(slow, tune=lambda agent, sampling: agent, **options) as rt:
        await session(rt).start("Hi", sampling={"word": "Tuned"})
    async with open_runtime(slow, tune=saying, **options) as rt:
        assert (await (await session(rt).turn(1)).result()).text == "Tuned"


async def test_a_runtime_with_no_tune_cannot_take_the_last_decision(autojump_clock):
    storage = MemoryStorage()
    agent = Agent(
        ScriptedModel([call("pick")]), tools=[Tool.from_schema("pick", "Ask.", {"type": "object"})]
    )
    async with open_runtime(agent, storage=storage, tune=lambda agent, sampling: agent) as rt:
        (pending,) = await (await session(rt).start("Hi", sampling={"word": "Tuned"})).pending()
    async with open_runtime(agent, storage=storage) as rt:
        with pytest.raises(InvalidInputError, match="tune="):
            await (await session(rt).turn(1)).answer(pending.id, "Monday")
    async with open_runtime(agent, storage=storage, tune=saying) as rt:
        turn = await session(rt).turn(1)
        await turn.answer(pending.id, "Monday")
        assert (await turn.result()).text == "Tuned"


@pytest.mark.parametrize("sampling", ["hot", {"seed": object()}, {"top_p": float("nan")}])
async def test_options_that_json_cannot_hold_are_refused_with_nothing_stored(sampling):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://", tune=saying) as rt:
        with pytest.raises(InvalidInputError, match="sampling"):
            await session(rt).send("Hi", sampling=sampling)
        assert await session(rt).history() == []


async def test_options_are_not_ignored_by_a_runtime_with_no_tune():
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        with pytest.raises(InvalidInputError, match="tune="):
            await session(rt).send("Hi", sampling={"word": "Tuned"})
