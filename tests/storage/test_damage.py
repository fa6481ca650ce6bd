"""A session whose rows are missing or undecodable fails alone, and can be deleted."""

import io
import sqlite3
from contextlib import closing
from datetime import timedelta
from functools import partial

import anyio
import pytest

from runtime import Agent, Limits, StorageError, TurnCancelledError, open_runtime
from runtime.sessions import heartbeat
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.transfer.exporting import export
from runtime.values.records import now
from tests.jobs.test_reminders import Taker
from tests.kit import dialogue, texts

pytestmark = pytest.mark.anyio

# For SQL and for Redis. In the first four a write meets the damage, and in the rest only a read.
DAMAGE = {
    "all turns lost": ("DELETE FROM runtime_turns WHERE session_id = {id}", "DEL {body}"),
    "garbled last turn": (
        "UPDATE runtime_turns SET failure = '[' WHERE session_id = {id} AND number = 3",
        "HSET {body} t3 [",
    ),
    "not even text": (
        "UPDATE runtime_turns SET metadata = {not_utf8} WHERE session_id = {id}",
        "SET {body} 1",
    ),
    "garbled session": (
        "UPDATE runtime_sessions SET title = {not_utf8} WHERE id = {id}",
        'HSET runtime:sessions "t\\x1fu\\x1fdefault\\x1fbroken" "v {id} 3 3 ["',
    ),
    "lost turn": (
        "DELETE FROM runtime_turns WHERE session_id = {id} AND number = 2",
        "HDEL {body} t2",
    ),
    "lost message": (
        "DELETE FROM runtime_messages WHERE session_id = {id} AND turn = 2 AND seq = 1",
        "HDEL {body} m2.1",
    ),
    "garbled message": (
        "UPDATE runtime_messages SET role = '?' WHERE session_id = {id} AND turn = 1",
        "HSET {body} m1.0 [",
    ),
}
QUICK_BEATS = Limits(max_silence=0.5)
NOT_UTF8 = {"sqlite": "CAST(x'ff' AS TEXT)", "postgresql": "'\\xff'", "mysql": "x'ff'"}


@pytest.fixture
def damage(database, server_of):
    kind, name = database.partition(":")[0], database.rpartition("/")[2]

    async def apply(key, how):
        async with open_storage(database) as storage:
            found = (await storage.session(key)).id
        statement = DAMAGE[how][kind == "redis"].format(
            id=found, body=f"runtime:session:{found}", not_utf8=NOT_UTF8.get(kind)
        )
        if kind == "sqlite":
            with closing(sqlite3.connect(database.removeprefix("sqlite:///"))) as file, file:
                file.execute(statement)
        elif kind == "redis":
            server_of(kind).execute(f"SELECT {name}\r\n{statement}")
        else:
            server_of(kind).execute(statement, name)

    return apply


@pytest.mark.parametrize("how", DAMAGE)
async def test_a_damaged_session_fails_alone_and_can_be_erased(database, damage, how):
    async with open_runtime(Agent(ScriptedModel("a")), storage=database) as rt:
        me = rt.scope("t", "u")
        broken, sound = me.session("broken"), me.session("sound")
        await broken.append(dialogue(3))
        await damage(broken.key, how)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sound.send, "needle")
            await anyio.lowlevel.checkpoint()
            with pytest.raises(StorageError, match=r"broken.* is damaged"):
                await broken.send("q")
        with pytest.raises(StorageError, match=r"broken.* is damaged"):
            await broken.history()
        assert texts(await sound.history()) == ["needle", "a"]
        assert len(await me.search("needle")) == 1
        assert len(await me.sessions(limit=10)) == 2

        assert await rt.erase_user("t", "u") == 2
        await broken.send("anew")
        assert texts(await broken.history()) == ["anew", "a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_damaged_session_holds_up_no_reminder_and_its_own_are_erased(database, damage):
    send, fired = anyio.create_memory_object_stream(2)
    with send, fired:
        async with open_runtime(Agent(ScriptedModel("a")), storage=database) as rt:
            broken, sound = (rt.scope("t", "u").session(name) for name in ("broken", "sound"))
            for chat in (broken, sound):
                await chat.append(dialogue(3))
                await chat.remind("x", timedelta())
            await damage(broken.key, "garbled session")
            taker = await rt.actors.spawn(partial(Taker, send.send))
            assert (await fired.receive()).key == sound.key
            await taker.stop()
            assert await rt.erase_user("t", "u") == 2
            await broken.append(dialogue(1))
            assert await rt._services.storage.due_reminders("default", now(), 9) == []


async def test_deleting_a_damaged_session_stops_its_turn_in_another_process(database, damage):
    agent = Agent(ScriptedModel([[anyio.Event()]]))
    async with (
        open_runtime(agent, storage=database) as one,
        open_runtime(agent, storage=database) as two,
    ):
        chat = one.scope("t", "u").session("broken")
        await chat.append(dialogue(2))
        turn = await chat.start("q")
        await damage(chat.key, "garbled last turn")
        assert await two.scope("t", "u").session("broken").delete()
        with pytest.raises(TurnCancelledError):
            await turn.result()
        assert await one._services.storage.claims_of(one._services.process) == []


async def test_threads_that_cannot_start_fail_calls_and_not_the_runtime(sqlite, monkeypatch):
    failed_beat = anyio.Event()

    async def refuse(*args, **options):
        raise RuntimeError("can't start new thread")

    async with open_runtime(Agent(ScriptedModel("a")), storage=sqlite, limits=QUICK_BEATS) as rt:
        chat = rt.scope("t", "u").session("c")
        with monkeypatch.context() as patch:
            patch.setattr(anyio.to_thread, "run_sync", refuse)
            patch.setattr(heartbeat.logger, "warning", lambda *args: failed_beat.set())
            for call in (partial(chat.send, "lost"), chat.history, chat.delete):
                with pytest.raises(StorageError, match="can't start new thread"):
                    await call()
            await failed_beat.wait()
        await chat.send("q")
        assert texts(await chat.history()) == ["q", "a"]


@pytest.mark.parametrize("how", ["all turns lost", "lost message", "garbled message"])
async def test_an_export_names_a_damaged_session_and_has_the_others(database, damage, how):
    async with open_runtime(Agent(ScriptedModel("a")), storage=database) as rt:
        for name in ("sound", "broken"):
            await (chat := rt.scope("t", "u").session(name)).append(dialogue(3))
    await damage(chat.key, how)
    left_out = []
    async with open_storage(database) as storage:
        assert await export(storage, io.BytesIO(), on_damage=left_out.append) == 1
    assert [("broken" in str(error)) for error in left_out] == [True]
