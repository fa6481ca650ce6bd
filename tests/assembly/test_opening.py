import asyncio

import anyio
import pytest

from runtime import Agent, ClosedError, InvalidInputError, Limits, StorageError, open_runtime
from runtime.storage.writes import End
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, first_piece, once, session, statuses, texts

pytestmark = pytest.mark.anyio


async def stored(url):
    async with open_runtime(Agent(ScriptedModel()), storage=url) as rt:
        return texts(await session(rt).history()), await statuses(session(rt))


async def test_an_exception_from_the_body_comes_out_as_itself(storage):
    with pytest.raises(KeyError):
        async with open_runtime(Agent(ScriptedModel()), storage=storage):
            raise KeyError("mine")


async def test_leaving_refuses_new_turns_and_lets_open_ones_finish(sqlite):
    left = anyio.Event()

    async def script(prompt):
        await left.wait()
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(ClosedError):
            await session(rt, "other").send("late")
        return "a"

    async with open_runtime(Agent(ScriptedModel(script)), storage=sqlite) as rt:
        turn = await session(rt).start("q")
        left.set()
    assert (await turn.result()).text == "a"
    assert await stored(sqlite) == (["q", "a"], ["completed"])
    for call in (session(rt).history, session(rt).delete, rt.scope("a", "b").sessions):
        with pytest.raises(ClosedError):
            await call()


@pytest.mark.parametrize("cancelled", [False, True])
async def test_turns_left_after_the_grace_or_a_cancellation_are_interrupted(sqlite, cancelled):
    agent = Agent(ScriptedModel([["half", anyio.Event()]]))
    limits = Limits(shutdown_grace=3600 if cancelled else 0)
    with anyio.CancelScope() as scope:
        async with open_runtime(agent, storage=sqlite, limits=limits) as rt:
            turn = await session(rt).start("q1")
            await session(rt).start("q2")
            await first_piece(turn)
            if cancelled:
                scope.cancel()
    with pytest.raises(ClosedError, match="interrupted"):
        await turn.result()
    assert await stored(sqlite) == (["q1", "half", "q2"], ["interrupted"] * 2)


async def test_two_runtimes_share_nothing():
    agent = Agent(ScriptedModel())
    async with (
        open_runtime(agent, storage="memory://") as one,
        open_runtime(agent, storage="memory://") as two,
    ):
        await session(one).send("q")
        assert await session(two).history() == []


@pytest.mark.parametrize(
    "url",
    [
        "chats.db",
        "sqlite://",
        "sqlite:///a?mode=ro",
        "sqlite:///:memory:",
        "oracle://u:hunter2@db",
        None,
    ],
)
async def test_a_wrong_storage_url_is_explained_and_not_quoted(url):
    with pytest.raises(InvalidInputError, match="sqlite:///") as refusal:
        async with open_runtime(Agent(ScriptedModel()), storage=url):
            pass
    assert "hunter2" not in str(refusal.value)


async def test_closing_ends_a_turn_whose_last_commit_failed():
    storage = FlakyStorage()
    storage.fail = once(End)
    with pytest.raises(StorageError):
        async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
            await session(rt).send("q")
    assert await stored(storage) == (["q"], ["interrupted"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_every_task_closes_the_runtime_and_says_so(sqlite, anyio_backend):
    others = asyncio.all_tasks()

    async def host():
        async with open_runtime(Agent(ScriptedModel([["a", anyio.Event()]])), storage=sqlite) as rt:
            await first_piece(await session(rt).start("q"))
            for task in asyncio.all_tasks() - others:
                task.cancel()
            await anyio.sleep_forever()

    with pytest.raises(ClosedError, match="ended early"):
        await host()
    assert await stored(sqlite) == (["q"], ["interrupted"])


async def test_the_fast_transport_is_used_on_asyncio_unless_turned_off(
    anyio_backend_name, monkeypatch
):
    async def is_fast(**options):
        async with open_runtime(Agent(ScriptedModel()), storage="memory://", **options) as rt:
            return type(rt._services.resources.workers.connections).__name__ == "FastConnections"

    monkeypatch.delenv("SESSION_RUNTIME_FAST", raising=False)
    assert await is_fast() == (anyio_backend_name == "asyncio")
    assert not await is_fast(fast=False)
    for off in ("0", "false"):
        monkeypatch.setenv("SESSION_RUNTIME_FAST", off)
        assert not await is_fast()
    monkeypatch.setenv("SESSION_RUNTIME_FAST", "banana")
    with pytest.raises(InvalidInputError, match="SESSION_RUNTIME_FAST"):
        await is_fast()
