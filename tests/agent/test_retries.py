import anyio
import pytest

from runtime import Agent, Limits, ModelError, Tool, open_runtime
from runtime.scheduler.retry import retry_delay
from runtime.testing import ScriptedModel
from tests.kit import call, session


def down(**options):
    return ModelError("down", kind="unavailable", **options)


def test_the_wait_follows_the_hint_or_doubles_up_to_eight_seconds():
    assert [retry_delay(down(), n, 6, 0) for n in range(7)] == [0.5, 1, 2, 4, 8, 8, None]
    assert retry_delay(down(), 0, 1, 1) == 0.375
    assert [retry_delay(down(retry_after=hint), 0, 1, 1) for hint in (120, 121)] == [120, None]
    assert retry_delay(down(retryable=False), 0, 1, 0) is None


@pytest.mark.trio
async def test_a_call_that_waits_to_retry_holds_no_slot(autojump_clock):
    model = ScriptedModel([down(retry_after=30), "other", "mine"], max_retries=1)
    limits = Limits(max_concurrency=1)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        turn = await session(rt).start("q")
        await model.wait_for_calls(1)
        await session(rt, "other").send("q")
        assert anyio.current_time() < 1
        assert (await turn.result()).text == "mine"
        assert anyio.current_time() == pytest.approx(30, abs=1)


@pytest.mark.trio
async def test_a_call_is_never_retried_once_text_was_shown(autojump_clock):
    model = ScriptedModel([["half", down()], "again"], max_retries=3)
    async with open_runtime(Agent(model), storage="memory://") as rt:
        with pytest.raises(ModelError):
            await session(rt).send("q")
    assert len(model.prompts) == 1


@pytest.mark.trio
async def test_429s_use_up_the_retries_when_no_call_gets_through(autojump_clock):
    busy = ModelError("busy", kind="rate_limit", retry_after=5)
    model = ScriptedModel(lambda prompt: busy, max_retries=2)
    async with open_runtime(Agent(model), storage="memory://") as rt:
        with pytest.raises(ModelError, match="busy"):
            await session(rt).send("q")
        assert anyio.current_time() >= 10
    assert len(model.prompts) == 3


@pytest.mark.trio
async def test_a_tool_past_its_time_limit_is_reported_and_not_run_again(autojump_clock):
    model = ScriptedModel([call("hang"), "ok"])
    agent = Agent(model, tools=[Tool(anyio.sleep_forever, name="hang", timeout=5)])
    async with open_runtime(agent, storage="memory://") as rt:
        await session(rt).send("q")
        assert anyio.current_time() == 5
    assert "timed out after 5 s" in model.prompts[1].messages[-1].text
