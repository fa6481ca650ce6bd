from datetime import timedelta

import anyio
import pytest

from runtime import Agent, RollingSummary, TurnCancelledError, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session

pytestmark = pytest.mark.trio


async def test_sessions_idle_past_the_age_are_deleted_and_busy_ones_spared(
    autojump_clock, monkeypatch
):
    monkeypatch.setattr("time.time_ns", lambda: int(autojump_clock.current_time() * 1e9))
    agent = Agent(ScriptedModel([[500, "a"]]))
    async with open_runtime(agent, storage="memory://", retention=timedelta(seconds=100)) as rt:
        await session(rt, "busy").start("q")
        for name in ("idle", "used"):
            await session(rt, name).append(dialogue(1))
        await anyio.sleep(90)
        await session(rt, "used").append(dialogue(1))
        await anyio.sleep(30)
        assert [key.conversation async for key in rt.session_keys()] == ["busy", "used"]


async def test_erasure_takes_exactly_one_user_or_tenant_with_summaries_and_open_turns(
    storage, tmp_path
):
    memory = RollingSummary(model=ScriptedModel("SECRET"))
    agent = Agent(ScriptedModel([[anyio.Event()]]), memory=memory)
    owners = [("a", "u"), ("a", "u2"), ("a", "U"), ("ab", "u"), ("A", "u"), ("%", "%")]

    async def left():
        return sorted({(key.tenant, key.user) async for key in rt.session_keys()})

    async with open_runtime(agent, storage=storage) as rt:
        for owner in owners:
            for source in ("web", "app"):
                await rt.scope(*owner, source).session("c").append(dialogue(15))
        assert await rt.scope("a", "u", "web").session("c").summarize() == "SECRET"
        turn = await rt.scope("a", "u").session("open").start("q")
        assert await rt.erase_user("a", "u") == 3
        with pytest.raises(TurnCancelledError):
            await turn.result()
        assert await left() == sorted(owners[1:])
        assert len([key async for key in rt.session_keys("a", "U")]) == 2
        assert (await rt.erase_tenant("a"), await rt.erase_tenant("%")) == (4, 2)
        assert await left() == [("A", "u"), ("ab", "u")]
        assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.iterdir())
