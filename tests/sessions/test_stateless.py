import anyio
import pytest

from runtime import Agent, ClosedError, InvalidInputError, Limits, OverloadedError, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import first_piece, session, texts

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi"}]


async def test_complete_sends_a_strict_prompt_and_stores_nothing():
    model = ScriptedModel("a")
    async with open_runtime(Agent(model, system="S"), storage="memory://") as rt:
        parts = {"role": "user", "content": [{"type": "text", "text": "there"}]}
        reply = await rt.scope("t", "u").complete([*HI, {"role": "system", "content": "T"}, parts])
        assert rt.statistics().storage.writes == rt.statistics().registry.sessions == 0
    assert (reply.text, reply.turn) == ("a", None)
    assert texts(model.prompts[0]) == ["S\n\nT", "Hi\n\nthere"]


async def test_a_streamed_call_shares_the_limits_of_turns_until_it_is_left():
    model = ScriptedModel([["so", anyio.Event()], "a"])
    limits = Limits(max_pending=1)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        async with rt.scope("t", "u").complete_stream(HI) as stream:
            assert await first_piece(stream) == "so"
            assert rt.statistics().pool.tenants["t"].running == 1
            with pytest.raises(OverloadedError):
                await session(rt).send("q")
        assert model.running == 0
        await session(rt).send("q")


async def test_closing_ends_a_call_that_is_still_open():
    model = ScriptedModel([[anyio.Event()]])

    async def call(rt):
        with pytest.raises(ClosedError):
            await rt.scope("t", "u").complete(HI)

    async with (
        anyio.create_task_group() as tasks,
        open_runtime(Agent(model), storage="memory://", limits=Limits(shutdown_grace=0)) as rt,
    ):
        tasks.start_soon(call, rt)
        await model.wait_for_calls(1)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "must be a list"),
        ([], "with text"),
        ([*HI, {"role": "bot", "content": "x"}], r"messages\[1\]: role"),
        ([{"role": "user", "text": "x"}], "no content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "tool call"),
    ],
)
async def test_a_bad_list_of_messages_is_explained(messages, cause):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        with pytest.raises(InvalidInputError, match=cause):
            await rt.scope("t", "u").complete(messages)
