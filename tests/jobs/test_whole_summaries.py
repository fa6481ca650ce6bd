import anyio
import pytest

from runtime import Agent, InvalidInputError, RollingSummary, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session
from tests.sessions.test_replacing import echo_words, turns_in

pytestmark = pytest.mark.trio


def runtime(write=echo_words, answer="Fine."):
    memory = RollingSummary(model=ScriptedModel(write))
    return open_runtime(Agent(ScriptedModel(answer), memory=memory), storage="memory://")


@pytest.mark.parametrize("turns", [1, 40])
async def test_a_whole_summary_has_every_turn_and_changes_no_prompt(turns):
    async with runtime() as rt:
        chat = session(rt)
        assert await chat.summarize(whole=True) is None
        await chat.append(dialogue(turns))
        stored, preview = await chat.summarize(), await chat.preview("And?")
        assert turns_in(await chat.summarize(whole=True)) == set(range(1, turns + 1))
        assert (await chat.summary(), await chat.preview("And?")) == (stored, preview)


async def test_an_open_turn_is_left_out():
    async with runtime(answer=[anyio.Event()]) as rt:
        await session(rt).append(dialogue(2))
        async with session(rt).stream("q3"):
            assert turns_in(await session(rt).summarize(whole=True)) == {1, 2}


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_words_that_are_removed_while_it_is_written_are_not_returned(is_deleted):
    began, changed = anyio.Event(), anyio.Event()

    async def write(prompt):
        began.set()
        await changed.wait()
        return echo_words(prompt)

    async def change():
        await began.wait()
        await (chat.delete() if is_deleted else chat.send("Better.", replace=2))
        changed.set()

    async with runtime(write) as rt, anyio.create_task_group() as tasks:
        await (chat := session(rt)).append(dialogue(4))
        tasks.start_soon(change)
        summary = await chat.summarize(whole=True)
    assert summary is None if is_deleted else turns_in(summary) == {1}


async def test_it_needs_a_summary_model():
    async with open_runtime(Agent(ScriptedModel("a")), storage="memory://") as rt:
        await session(rt).append(dialogue(1))
        with pytest.raises(InvalidInputError, match="No model writes"):
            await session(rt).summarize(whole=True)
