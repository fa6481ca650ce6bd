"""What feeds cost, their bounds, and what they do when news is lost."""

import gc

import pytest
import trio

from runtime import Agent, InvalidInputError, Limits, OverloadedError, StorageError, open_runtime
from runtime.sessions.watcher import MAX_BEHIND, Watch
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import Connection, dialogue, session
from tests.sessions.feeds.kit import change, told, two_runtimes, until

pytestmark = pytest.mark.trio
AGENT = Agent(ScriptedModel())


async def calls_of_idle_feeds(count):
    link = Connection(MemoryStorage())
    async with open_runtime(AGENT, storage=link) as rt, trio.open_nursery() as tasks:
        for number in range(count):
            me = rt.scope("acme", f"u{number}")
            tasks.start_soon(anext, me.changes() if number % 2 else me.session("chat").events())
        await trio.sleep(1.05)
        link.calls.clear()
        await trio.sleep(10)
        tasks.cancel_scope.cancel()
        return link.calls.copy()


async def test_5000_idle_feeds_read_as_much_as_two_and_none_read_nothing(autojump_clock):
    few = await calls_of_idle_feeds(2)
    assert await calls_of_idle_feeds(5000) == few
    assert few - await calls_of_idle_feeds(0) == {"take_news": 100}


async def test_a_tenant_gets_its_share_and_a_dropped_feed_frees_its_room(autojump_clock):
    link = Connection(storage := MemoryStorage())
    async with open_runtime(AGENT, storage=link, limits=Limits(max_feeds=4)) as rt:
        feeds = [await session(rt).events().__aenter__() for _ in range(3)]
        with pytest.raises(OverloadedError, match=r"share of the open feeds.*Limits\.max_feeds"):
            await anext(rt.scope("acme", "u2").changes())
        async with rt.scope("rival", "u1").changes():
            feeds.clear()
            gc.collect()
            async with rt.scope("acme", "u2").changes():
                pass
        await trio.sleep(1)
        link.calls.clear()
        await trio.sleep(10)
        assert (link.calls["take_news"], storage._watchers, storage._news) == (0, {}, {})


async def test_a_slow_reader_gets_one_change_for_many_and_past_a_bound_a_reset(autojump_clock):
    async with open_runtime(AGENT, storage="memory://") as rt:
        me = rt.scope("acme", "u1")
        await session(rt).send("Hi")
        async with me.changes() as feed:
            for _ in range(3):
                await session(rt).send("Hi")
            await trio.sleep(1)
            found = await anext(feed)
            assert (found.kind, found.session.turns) == ("updated", 4)
            for number in range(MAX_BEHIND + 1):
                await session(rt, f"s{number}").append(dialogue(1))
            await trio.sleep(1)
            assert await change(feed) == ("reset", None)
            await session(rt).delete()
            await session(rt).append(dialogue(1))
            assert [await change(feed) for _ in "12"] == [("deleted", "chat"), ("created", "chat")]
        assert await change(me.changes(after=found.position)) == ("reset", None)
        with pytest.raises(InvalidInputError, match="position"):
            me.changes(after="1.1.end")


@pytest.mark.parametrize("seconds", [2, 60], ids=["cut off", "given up for dead"])
async def test_feeds_catch_up_after_their_process_lost_its_storage(autojump_clock, seconds):
    link = Connection(storage := MemoryStorage())
    async with (
        open_runtime(AGENT, storage=link) as one,
        open_runtime(AGENT, storage=storage) as two,
        one.scope("acme", "u1").changes() as changes,
        session(one).events() as events,
    ):
        link.is_cut = True
        with pytest.raises(StorageError):
            await anext(session(one, "other").events())
        await trio.sleep(seconds)
        await session(two).append(dialogue(1))
        link.is_cut = False
        assert told(await until(events)) == ["1:q1", "a1", "completed"]
        assert await change(changes) == ("reset", None)
        await trio.sleep(1)
        await session(two, "new").append(dialogue(1))
        while await change(changes) != ("created", "new"):
            pass


class NoNews(MemoryStorage):
    commits_overlap = False

    def _leave_news(self, ledger):
        pass


@pytest.mark.parametrize("cause", ["an overlapping commit", "a process of format 1"])
async def test_feeds_find_a_commit_that_left_no_news(autojump_clock, cause):
    storage = NoNews()
    storage.commits_overlap = "overlapping" in cause
    link = Connection(storage, oldest_version=None if storage.commits_overlap else 1)
    async with two_runtimes(AGENT, link) as (one, two):
        for name in ("kept", "renamed", "deleted", "updated"):
            await session(two, name).append(dialogue(1))
        async with one.scope("acme", "u1").changes() as changes, session(one).events() as events:
            await session(two).append(dialogue(1))
            await session(two, "renamed").rename("New")
            await session(two, "deleted").delete()
            await session(two, "updated").append(dialogue(1))
            assert told(await until(events)) == ["1:q1", "a1", "completed"]
            expected = {("created", "chat")} | {(k, k) for k in ("renamed", "deleted", "updated")}
            assert {await change(changes) for _ in range(4)} == expected
            with trio.move_on_after(100):
                pytest.fail(f"Nothing else happened, but it gave {await anext(changes)}.")


async def test_much_news_for_many_feeds_does_not_hold_the_event_loop(autojump_clock, monkeypatch):
    hear, stretches = Watch.hear, []

    def counted(watch, news):
        if not stretches or stretches[-1][0] != trio.lowlevel.current_task()._schedule_points:
            stretches.append([trio.lowlevel.current_task()._schedule_points, 0])
        stretches[-1][1] += 1
        hear(watch, news)

    monkeypatch.setattr(Watch, "hear", counted)
    async with open_runtime(AGENT, storage="memory://") as rt:
        feeds = [await rt.scope("acme", "u1").changes().__aenter__() for _ in range(100)]
        for number in range(100):
            await session(rt, f"c{number}").append(dialogue(1))
        await trio.sleep(1)
        for feed in (feeds[0], feeds[-1]):
            assert [await change(feed) for _ in range(100)] == [
                ("created", f"c{number}") for number in range(100)
            ]
    assert max(count for _, count in stretches) <= 2100
