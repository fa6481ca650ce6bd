import gc
import random
import weakref

import anyio
import pytest

from runtime import (
    Agent,
    Limits,
    ModelError,
    OpenAIChat,
    SessionKey,
    SlidingWindow,
    WrongThreadError,
    open_runtime,
)
from runtime.sessions.store import Tail
from runtime.testing import ScriptedModel, ScriptedServer
from tests.kit import session, texts

pytestmark = pytest.mark.anyio


def key(name):
    return SessionKey("acme", "u1", "default", name)


async def test_an_ended_turn_is_freed_without_the_collector_though_its_connection_is_kept():
    async with (
        ScriptedServer("a") as server,
        open_runtime(Agent(OpenAIChat("m", base_url=server.base_url)), storage="memory://") as rt,
    ):
        gc.disable()
        try:
            turn = await session(rt).start("q")
            await turn.result()
            run = weakref.ref(turn._feed.feed)
            del turn
            await anyio.wait_all_tasks_blocked()
            assert run() is None
        finally:
            gc.enable()


async def test_the_least_recently_used_session_is_evicted_and_disposed_of(storage):
    limits = Limits(max_sessions=2)
    async with open_runtime(Agent(ScriptedModel()), storage=storage, limits=limits) as rt:
        entries = rt._parts.registry.cache
        for name in "aba":
            await session(rt, name).send("q")
        b = entries._idle[key("b")]
        await session(rt, "c").send("q")
        assert [name for name in "abc" if key(name) in entries] == ["a", "c"]
        assert (b.agent, b.store.snapshot()) == (None, Tail())
        await session(rt, "a").send("q")
        assert [len(await session(rt, name).history()) for name in "ab"] == [6, 2]
        assert (rt.statistics().registry.peak_sessions, entries.evictions) == (2, 1)


async def test_a_busy_session_is_never_evicted():
    go = anyio.Event()
    model = ScriptedModel([[go, "a"], "b", "c"])
    async with open_runtime(Agent(model), storage="memory://", limits=Limits(max_sessions=2)) as rt:
        turn = await session(rt, "a").start("q")
        await model.wait_for_calls(1)
        for name in "bc":
            await session(rt, name).send("q")
        assert [name for name in "abc" if key(name) in rt._parts.registry.cache] == ["a", "c"]
        go.set()
        await turn.result()


async def test_two_first_messages_at_once_load_the_session_once(sqlite):
    agent = Agent(ScriptedModel())
    async with open_runtime(agent, storage=sqlite) as rt:
        await session(rt).send("q1")
        assert rt.statistics().registry.loads == 0
    async with open_runtime(agent, storage=sqlite) as rt:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session(rt).send, "q2")
            tasks.start_soon(session(rt).send, "q3")
        assert rt.statistics().registry.loads == 1


async def test_a_reload_reaches_past_any_number_of_failed_turns(storage):
    model = ScriptedModel(["a1", *[ModelError("down", kind="unavailable")] * 30, "b", "a2"])
    async with open_runtime(Agent(model), storage=storage, limits=Limits(max_sessions=1)) as rt:
        await session(rt).send("q1")
        for _ in range(30):
            with pytest.raises(ModelError):
                await session(rt).send("lost")
        assert len(rt._parts.registry.cache._idle[key("chat")].store.snapshot().turns) == 2
        await session(rt, "other").send("q")
        await session(rt).send("q2")
    assert texts(model.prompts[-1]) == ["q1", "a1", "q2"]


async def test_a_wider_window_reads_what_a_narrow_one_let_go(storage):
    model = ScriptedModel("a")
    async with open_runtime(Agent(model, memory=SlidingWindow(3)), storage=storage) as rt:
        for number in range(9):
            await session(rt).send(f"q{number}")
        await session(rt).send("all", agent=Agent(model, memory=SlidingWindow(99)))
    assert [len(prompt.messages) for prompt in model.prompts[-2:]] == [3, 19]


LOOKALIKES = [
    ("a:b", "c", "d", "e"),
    ("a", "b:c", "d", "e"),
    ("a", "b", "c:d", "e"),
    ("a", "b", "c", "d:e"),
    ("a/b", "c", "d", "e"),
    ("a", "b/c", "d", "e"),
    *(("t", "u", "s", name) for name in ("chat-12", "chat-123", "chat-1_", "chat-%", "chat-12 ")),
    *(("t", "u", "s", name) for name in ("straße", "strasse", "é", "e", "e\u0301", "İ" * 128)),
    *((name, "u", "s", "c") for name in ("t", "T", "t ", "t%", "%", "_", "tt", "' OR ''='")),
    *(("t", name, "s", "c") for name in ("U", "u ", "uu", "%")),
    *(("t", "u", name, "c") for name in ("s ", "ss", "%")),
]


async def test_under_constant_eviction_every_prompt_is_its_own_sessions_and_whole(storage):
    keys = LOOKALIKES + [(f"t{n % 7}", f"u{n % 11}", "web", f"c{n}") for n in range(200)]
    model = ScriptedModel()
    todo = [index for index in range(len(keys)) for _ in range(3)]
    random.Random(0).shuffle(todo)

    async def work(rt):
        while todo:
            index = todo.pop()
            *scope, name = keys[index]
            await rt.scope(*scope).session(name).send(f"<{index}>")

    async with open_runtime(Agent(model), storage=storage, limits=Limits(max_sessions=16)) as rt:
        async with anyio.create_task_group() as tasks:
            for _ in range(16):
                tasks.start_soon(work, rt)
        for *scope, _ in LOOKALIKES:
            listed = {each.key for each in await rt.scope(*scope).sessions()}
            assert listed == {SessionKey(*each) for each in keys if list(each[:3]) == scope}
        statistics = rt.statistics().registry
    assert statistics.peak_sessions == 16
    assert statistics.evictions > 500
    assert sorted(texts(prompt) for prompt in model.prompts) == sorted(
        [f"<{index}>", f"You said: <{index}>"] * earlier + [f"<{index}>"]
        for index in range(len(keys))
        for earlier in range(3)
    )


async def test_a_write_from_another_thread_raises():
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        chat = session(rt)
        await chat.send("q")
        store = rt._parts.registry.cache._idle[key("chat")].store
        with pytest.raises(WrongThreadError):
            await anyio.to_thread.run_sync(store.clear)
        for call in ((chat.send, "q"), (chat.rename, "title"), (chat.delete,), (chat.history,)):
            with pytest.raises(WrongThreadError):
                await anyio.to_thread.run_sync(anyio.run, *call)
        assert len(await chat.history()) == 2


async def test_turns_that_the_factory_refuses_do_not_pile_up_in_memory():
    def factory(key):
        raise ModelError("revoked", kind="auth")

    async with open_runtime(factory, storage="memory://") as rt:
        for _ in range(3):
            with pytest.raises(ModelError):
                await session(rt).send("q")
        assert rt._parts.registry.cache._idle[key("chat")].store.snapshot().turns == ()
