from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from math import inf

import anyio
import pytest

from runtime import (
    Actor,
    Agent,
    ClosedError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    open_runtime,
    open_supervisor,
)
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.transfer.documents import BadLineError
from runtime.values.records import now
from tests.jobs.kit import LeaseStorage
from tests.kit import dialogue, session
from tests.transfer.kit import dump, load

AGENT = Agent(ScriptedModel("a"))
AT_ONCE, HOUR = timedelta(), timedelta(hours=1)
MINUTE = timedelta(minutes=1)


class Taker(Actor):
    def __init__(self, handle, queue="default"):
        self.handle, self.queue = handle, queue

    async def on_start(self):
        self.ref.take_reminders(self.queue)

    async def receive(self, reminder):
        await self.handle(reminder)


async def begun(chat):
    await chat.append(dialogue(1))
    return chat


class World:
    """Processes on one storage and a virtual clock, and the reminders that they began."""

    def __init__(self):
        self.storage, self.fired = LeaseStorage(), []

    @asynccontextmanager
    async def process(self, then=None, queue="default"):
        async def handle(reminder):
            self.fired.append((reminder.name, round(anyio.current_time())))
            if then:
                await then(session(rt), reminder)

        async with open_runtime(AGENT, storage=self.storage) as rt:
            await rt.actors.spawn(partial(Taker, handle, queue))
            yield rt


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: round(anyio.current_time() * 1e9))
    return World()


@pytest.mark.anyio
async def test_reminders_outlive_their_runtime_and_each_fires_in_one_of_two_others(database):
    async with open_runtime(AGENT, storage=database) as rt:
        chats = [await begun(session(rt, f"c{n}")) for n in range(6)]
        due = [await chat.remind(name, AT_ONCE, {"é": [1]}) for chat in chats for name in "xy"]
        later = await chats[0].remind("later", HOUR)
    send, fired = anyio.create_memory_object_stream(inf)
    with send, fired:
        async with (
            open_runtime(AGENT, storage=database) as a,
            open_runtime(AGENT, storage=database) as b,
        ):
            for rt in (a, b):
                await rt.actors.spawn(partial(Taker, send.send))
            got = [await fired.receive() for _ in due]
        assert not fired.statistics().current_buffer_used
    assert sorted(got, key=lambda each: (each.key, each.name)) == due
    async with open_runtime(AGENT, storage=database) as rt:
        assert [each for n in range(6) for each in await session(rt, f"c{n}").reminders()] == [
            later
        ]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tenants_take_turns_in_the_index_and_erasing_empties_it(database):
    await check_index(database)


@pytest.mark.anyio
async def test_the_index_in_memory_is_the_same():
    await check_index("memory://")


async def check_index(url):
    async def due(limit=9, queue="default", ahead=0):
        found = await storage.due_reminders(queue, now() + ahead, limit)
        return [key.conversation for _, key in found]

    async with open_storage(url) as storage, open_runtime(AGENT, storage=storage) as rt:
        chats = {}
        for age, name in enumerate(["b1", "a3", "a2", "a1"]):
            chats[name] = await begun(rt.scope(name[0], name).session(name))
            await chats[name].remind("x", -age * HOUR)
        await chats["a1"].remind("y", AT_ONCE, queue="Other é")
        assert await due() == ["a1", "b1", "a2", "a3"]
        assert (await due(2), await due(queue="Other é")) == (["a1", "b1"], ["a1"])
        await chats["a1"].remind("x", HOUR)
        assert await chats["a2"].cancel_reminder("x")
        assert not await chats["a2"].cancel_reminder("x")
        assert await due() == ["a3", "b1"]
        await rt.erase_user("a", "a1")
        await chats["b1"].delete()
        for name in ("a1", "b1"):
            assert await (await begun(chats[name])).reminders() == []
        assert (await due(ahead=10**12), await due(queue="Other é")) == (["a3"], [])


@pytest.mark.trio
async def test_a_reminder_fires_on_time_in_its_queue_unless_replaced_or_cancelled(
    world, autojump_clock
):
    async with world.process() as rt:
        chat = await begun(session(rt))
        for name in ("kept", "moved", "cancelled"):
            await chat.remind(name, MINUTE)
        await chat.remind("elsewhere", MINUTE, queue="mail")
        await chat.remind("moved", datetime.fromtimestamp(90, UTC))
        await chat.cancel_reminder("cancelled")
        await anyio.sleep(100)
        async with world.process(queue="mail"):
            await anyio.sleep(5)
    assert world.fired == [("kept", 60), ("moved", 90), ("elsewhere", 100)]


@pytest.mark.trio
async def test_a_handler_can_set_the_same_name_again(world, autojump_clock):
    async with world.process(lambda chat, due: chat.remind(due.name, MINUTE)) as rt:
        await (await begun(session(rt))).remind("x", MINUTE)
        await anyio.sleep(190)
    assert world.fired == [("x", 60), ("x", 120), ("x", 180)]


@pytest.mark.trio
@pytest.mark.parametrize(("takes", "fired"), [(3, [1]), (inf, [1, 7])])
async def test_a_stop_leaves_a_reminder_to_a_peer_only_if_it_cuts_it_short(
    world, autojump_clock, takes, fired
):
    async with open_runtime(AGENT, storage=world.storage) as rt:
        await (await begun(session(rt))).remind("x", timedelta(seconds=1))

    async def peer():
        await anyio.sleep(2.25)
        async with world.process():
            await anyio.sleep(20)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(peer)
        async with world.process(lambda *_: anyio.sleep(takes)):
            await anyio.sleep(2)
    assert world.fired == [("x", at) for at in fired]


@pytest.mark.trio
async def test_the_lease_of_a_dead_process_holds_a_reminder_until_it_is_forgotten(
    world, autojump_clock
):
    async with world.process() as rt:
        chat = await begun(session(rt))
        await world.storage.beat(1, 10)
        stored = await world.storage.session(chat.key)
        assert await world.storage.take_lease(f"reminders:{stored.id}:default", 1)
        await chat.remind("x", AT_ONCE)
        await anyio.sleep(30)
    [(_, at)] = world.fired
    assert 10 <= at <= 15


@pytest.mark.trio
async def test_a_failing_reminder_is_put_off_and_at_last_dropped(
    world, autojump_clock, monkeypatch, caplog
):
    monkeypatch.setattr("runtime.jobs.reminders.RETRY_DELAYS", (10, 30))

    async def fail(chat, reminder):
        raise ValueError(f"failure {reminder.failures}")

    async with world.process(fail) as rt:
        await (chat := await begun(session(rt))).remind("x", timedelta(seconds=5))
        await anyio.sleep(100)
        assert await chat.reminders() == []
    assert [at for _, at in world.fired] == [5, 15, 45]
    assert "failure 2" in caplog.text
    assert "is dropped" in caplog.text


@pytest.mark.trio
async def test_a_turn_that_a_closing_runtime_refuses_costs_the_reminder_no_attempt(
    world, autojump_clock
):
    async with world.process(lambda chat, _: chat.send("Follow up.")) as rt:
        reminder = await (chat := await begun(session(rt))).remind("x", timedelta(seconds=1))
        rt.begin_shutdown()
        await anyio.sleep(1.05)
        with pytest.raises(ClosedError):
            await chat.send("No.")
        assert world.fired
        assert await chat.reminders() == [reminder]


@pytest.mark.trio
async def test_a_reminder_that_falls_due_in_an_outage_fires_after_it(world, autojump_clock):
    async with world.process() as rt:
        await (await begun(session(rt))).remind("x", timedelta(seconds=2))
        world.storage.down = True
        await anyio.sleep(5.75)
        world.storage.down = False
        await anyio.sleep(20)
    [(_, at)] = world.fired
    assert at >= 6


@pytest.mark.trio
async def test_a_bad_reminder_is_refused_and_stores_nothing():
    async with open_runtime(AGENT, storage="memory://") as rt:
        chat = session(rt)
        with pytest.raises(NotFoundError):
            await chat.remind("x", HOUR)
        await begun(chat)
        for cause, arguments in [
            ("name is empty", ("", HOUR)),
            ("timedelta or a datetime", ("x", 3600)),
            ("time zone", ("x", datetime(2030, 1, 1))),
            ("1970 to 2199", ("x", timedelta.max)),
            ("JSON value", ("x", HOUR, object())),
            ("1024 bytes", ("x", HOUR, "é" * 600)),
        ]:
            with pytest.raises(InvalidInputError, match=cause):
                await chat.remind(*arguments)
        rt._services.peers.know_format_2 = False
        with pytest.raises(ConflictError, match="earlier release"):
            await chat.remind("x", HOUR)
        rt._services.peers.know_format_2 = True
        assert await chat.reminders() == []
        for number in (*range(32), 0):
            await chat.remind(f"r{number}", HOUR)
        with pytest.raises(ConflictError, match="32 reminders"):
            await chat.remind("x", HOUR)
    async with open_supervisor() as actors:
        with pytest.raises(InvalidInputError, match="need storage"):
            await actors.spawn(partial(Taker, None))


@pytest.mark.trio
async def test_an_export_keeps_reminders_but_a_fork_or_a_second_import_adds_none():
    source, target = MemoryStorage(), MemoryStorage()
    async with open_runtime(AGENT, storage=source) as rt:
        chat = await begun(session(rt))
        reminders = [await chat.remind(name, AT_ONCE, [name], queue="q") for name in "xy"]
        exported = await dump(source)
        assert await (await chat.fork("copy")).reminders() == []
    for bad in (b'"name":"x"', b'"name":""'):
        with pytest.raises(BadLineError, match="name"):
            await load(target, exported.replace(b'"name":"y"', bad))
    assert await load(target, exported) == ["new"]
    assert len(await target.due_reminders("q", now(), 9)) == 1
    async with open_runtime(AGENT, storage=target) as rt:
        assert await session(rt).reminders() == reminders
        await session(rt).cancel_reminder("x")
        assert await load(target, exported) == ["unchanged"]
        assert await session(rt).reminders() == reminders[1:]


@pytest.mark.trio
async def test_a_reminder_does_not_wait_for_a_page_of_another_tenants(world, autojump_clock):
    async with world.process(then=lambda chat, reminder: anyio.sleep(10)) as rt:
        for number in range(20):
            await (await begun(session(rt, f"c{number}", tenant="noisy"))).remind("noisy", MINUTE)
        await (await begun(session(rt))).remind("quiet", MINUTE + timedelta(seconds=5))
        await anyio.sleep(300)
    names = [name for name, _ in world.fired]
    assert (len(names), names.index("quiet")) == (21, 2)
