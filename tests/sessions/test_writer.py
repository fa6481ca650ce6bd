"""What a run holds is written again until storage has it."""

import anyio
import pytest

from runtime import Agent, ClosedError, Limits, Role, StorageError, open_runtime
from runtime.storage.base import RolledBackError
from runtime.storage.writes import AddStep, End
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, call, once, session, statuses, texts

pytestmark = pytest.mark.trio


async def end_outage(storage, seconds):
    await anyio.sleep(seconds)
    storage.down = False


@pytest.mark.parametrize("seconds", [0.1, 600])
async def test_results_and_replies_outlast_an_outage(seconds, autojump_clock):
    storage, ran = FlakyStorage(), []

    def begin_outage():
        storage.down = True
        tasks.start_soon(end_outage, storage, seconds)

    async def book(name: str) -> str:
        ran.append(name)
        await anyio.sleep(len(ran) / 100)
        if not storage.down:
            begin_outage()
        return name.upper()

    def script(prompt):
        if prompt.messages[-1].role is not Role.TOOL:
            return [call("book", name, name=name) for name in "abc"]
        begin_outage()
        return "Booked."

    agent = Agent(ScriptedModel(script), tools=[book])
    async with open_runtime(agent, storage=storage) as rt, anyio.create_task_group() as tasks:
        assert (await session(rt).send("q")).text == "Booked."
        assert sorted(texts(await session(rt).history())) == ["", "A", "B", "Booked.", "C", "q"]
    assert sorted(ran) == ["a", "b", "c"]


@pytest.mark.parametrize("kind", [AddStep, End])
async def test_a_write_that_landed_unheard_is_stored_and_counted_once(kind, autojump_clock):
    async def look() -> str:
        return "found"

    async def talk(storage):
        model = ScriptedModel([call("look"), "Done"])
        async with open_runtime(Agent(model, tools=[look]), storage=storage) as rt:
            return await session(rt).send("q"), texts(await session(rt).history())

    flaky = FlakyStorage()
    flaky.lose_answer = once(kind)
    assert await talk(flaky) == await talk(FlakyStorage())


async def test_a_reply_that_storage_always_refuses_fails_soon(autojump_clock):
    class Refusing(FlakyStorage):
        async def commit(self, process, writes):
            if any(isinstance(write, End) for write in writes):
                raise RolledBackError("It is too long.")
            return await super().commit(process, writes)

    async with open_runtime(Agent(ScriptedModel()), storage=Refusing()) as rt:
        with anyio.fail_after(10), pytest.raises(StorageError, match="too long"):
            await session(rt).send("q")
        await anyio.sleep(1)
        assert await statuses(session(rt)) == ["interrupted"]


async def test_an_outage_holds_up_closing_for_no_longer_than_the_grace(autojump_clock):
    storage, agent = FlakyStorage(), Agent(ScriptedModel(delay=1))
    async with open_runtime(agent, storage=storage, limits=Limits(shutdown_grace=5)) as rt:
        turn = await session(rt).start("q")
        storage.down = True
    assert anyio.current_time() == 5
    with pytest.raises((ClosedError, StorageError)):
        await turn.result()
