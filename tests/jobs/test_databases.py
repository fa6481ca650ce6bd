"""Two runtimes share their jobs through a real database."""

from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
import pytest

from runtime import Agent, InvalidInputError, open_runtime
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from tests.actors.kit import Doer
from tests.jobs.test_summarizer import runtime
from tests.kit import dialogue, session

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_summary_that_two_ask_for_at_once_is_written_once(database):
    writer = ScriptedModel("S", delay=0.1)
    async with runtime(writer, database) as a, runtime(writer, database) as b:
        await session(a).append(dialogue(20))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session(a).summarize)
            assert await session(b).summarize() == "S"
    assert len(writer.prompts) == 1


@pytest.mark.parametrize("durable", [False, True])
async def test_no_tick_is_handled_twice(database, durable):
    seen, enough = [], anyio.Event()

    async def tick(storage, actor):
        # What is recorded, before a tick or after the one before it, tells ticks apart.
        seen.append(await storage.last_tick("schedule:job"))
        if len(seen) == 5:
            enough.set()

    async with (
        open_storage(database) as storage,
        runtime(None, database) as a,
        runtime(None, database) as b,
    ):
        for rt in (a, b):
            ref = await rt.actors.spawn(Doer)
            ref.every(0.07, partial(tick, storage), name="job", durable=durable)
        await enough.wait()
    assert seen == sorted(set(seen))


async def test_session_keys_can_be_only_those_that_were_active_since(database):
    async def since(moment, *owner):
        return [key.conversation async for key in rt.session_keys(*owner, updated_since=moment)]

    async with open_runtime(Agent(ScriptedModel("a")), storage=database) as rt:
        for name in "abc":
            await session(rt, name).append(dialogue(1))
        moment = datetime.now(UTC)
        await session(rt, "c").send("Again.")
        await session(rt, "a").append(dialogue(1))
        await session(rt, "b").remind("later", timedelta(hours=1))
        assert await since(moment) == ["a", "c"]
        assert await since(moment, "nobody") == await since(moment + timedelta(days=1)) == []
        with pytest.raises(InvalidInputError, match="time zone"):
            await since(moment.replace(tzinfo=None))
