import pytest
import trio

from runtime import (
    Agent,
    ClosedError,
    ConflictError,
    InvalidInputError,
    ModelError,
    SessionDeletedEvent,
    TextEvent,
    Tool,
    WaitingEvent,
    open_runtime,
)
from runtime.storage.base import LastingStorageError
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.writes import End
from runtime.testing import ScriptedModel
from tests.kit import Connection, FlakyStorage, call, crashing, dialogue, once, session
from tests.sessions.feeds.kit import says, told, two_runtimes, until

pytestmark = pytest.mark.trio


async def drain(feed):
    """All that comes before the feed falls silent."""
    events = []
    while True:
        with trio.move_on_after(60) as silence:
            events.append(await anext(feed))
        if silence.cancelled_caught:
            return events


async def test_it_begins_with_the_open_turn_or_else_the_next(autojump_clock):
    async with open_runtime(Agent(ScriptedModel("Yes.", delay=1)), storage="memory://") as rt:
        chat = session(rt)
        await chat.append(dialogue(2))
        async with chat.events() as before:
            await chat.start("Hi")
            await chat.start("More")
            rest = ["3:Hi", "Yes.", "completed", "4:More", "Yes.", "completed"]
            assert told(await drain(chat.events())) == told(await drain(before)) == rest
        assert await drain(chat.events()) == []
        assert told(await drain(chat.events(after=1))) == ["2:q2", "a2", "completed", *rest]


async def test_text_of_this_process_comes_as_it_is_written(autojump_clock):
    agent = Agent(ScriptedModel("One two three.", chunk_delay=1))
    async with open_runtime(agent, storage="memory://") as rt, session(rt).events() as feed:
        turn = await session(rt).start("Hi")
        await until(feed, TextEvent)
        assert turn.status.is_open
        assert (await until(feed))[-1].reply.is_repeat


async def test_an_appended_turn_takes_the_positions_of_its_own_events(autojump_clock):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        await session(rt).send("Hi")
        await session(rt).append(says("assistant", "Still there?"))
        turn = await session(rt).turn(2)
        text, end = [event async for event in turn.events()]
        assert (text.position.turn, end.position.turn) == (2, 2)
        assert [event async for event in turn.events(str(text.position))] == [end]
        _, in_feed, _ = await drain(session(rt).events(after=1))
        assert [event async for event in turn.events(in_feed.position)] == [end]


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_a_last_turn_that_goes_on_after_its_end_is_not_missed(autojump_clock, is_resumed):
    refusal = ModelError("No.", kind="bad_request", retryable=False)
    agent = Agent(ScriptedModel(["Adopted.", refusal, "Retried."]))
    async with two_runtimes(agent, MemoryStorage()) as (one, two), session(one).events() as feed:
        chat = session(two)

        async def news():
            nonlocal feed
            if is_resumed:
                feed = session(one).events(str(feed.position))
            return await drain(feed)

        await chat.append(says("user", "Help"), author="Dana")
        events = await news()
        assert (told(events), events[0].author) == (["1:Help", "completed"], "Dana")
        await chat.append(says("assistant", "Here."), author="Sam")
        events = await news()
        assert (told(events), events[0].author) == (["Here.", "completed"], "Sam")

        await chat.append(says("user", "Saved"))
        assert told(await news()) == ["2:Saved", "completed"]
        await chat.send("Saved")
        assert told(await news()) == ["Restart", "Adopted.", "completed"]

        with pytest.raises(ModelError):
            await chat.send("Again", request_id="a")
        assert told(await news()) == ["3:Again", "failed"]
        await chat.send("Again", request_id="a")
        await chat.append(says("user", "Next"))
        assert told(await news()) == ["Restart", "Retried.", "completed", "4:Next", "completed"]


async def test_a_turn_says_which_ones_it_replaces(autojump_clock):
    async with two_runtimes(Agent(ScriptedModel("New.")), MemoryStorage()) as (one, two):
        await session(two).append(dialogue(3))
        async with session(one).events() as feed:
            await session(two).send("Better", replace=2)
            started, *_ = await until(feed)
        assert (started.turn, started.replaces) == (4, 2)
        replayed = await anext(session(one).events(after=1))
        assert (replayed.replaces, replayed.question.replaced_by) == (None, 4)


async def test_each_message_of_a_burst_is_a_turn_and_the_last_has_the_reply(autojump_clock):
    agent = Agent(ScriptedModel("Both."))
    async with two_runtimes(agent, MemoryStorage()) as (one, two), session(one).events() as feed:
        for rt, text in ((one, "Hi"), (two, "And")):
            await session(rt).start(text, on_busy="merge", quiet=2)
        events = await drain(feed)
    assert told(events) == ["1:Hi", "merged", "2:And", "Both.", "completed"]
    assert events[1].merged_into == 2


async def test_a_reader_who_was_away_learns_that_the_session_is_another(autojump_clock):
    agent = Agent(ScriptedModel(delay=1000))
    async with two_runtimes(agent, MemoryStorage()) as (one, two), session(one).events() as feed:
        await session(two).start("Hi")
        away = (await anext(feed)).position
        await session(two).delete()
        assert told(await until(feed, SessionDeletedEvent)) == ["cancelled", "deleted"]
        await session(two).append(dialogue(1))
        new = ["1:q1", "a1", "completed"]
        assert told(await drain(feed)) == new
        assert told(await drain(session(one).events(str(away)))) == ["deleted", *new]


async def test_a_turn_that_waits_is_not_polled(autojump_clock):
    # The virtual clock would not wait for the thread of a sync tool.
    async def refund() -> str:
        """Refund the order."""
        return "Done."

    agent = Agent(ScriptedModel([call("refund"), "Refunded."]), tools=[Tool(refund, approval=True)])
    link = Connection(storage := MemoryStorage())
    async with (
        open_runtime(agent, storage=link) as one,
        open_runtime(agent, storage=storage) as two,
        session(one).events() as feed,
    ):
        turn = await session(two).start("Hi")
        [pending] = (await until(feed, WaitingEvent))[-1].calls
        await drain(feed)
        link.calls.clear()
        assert await drain(feed) == []
        assert not link.calls["turns"]
        await turn.approve(pending.id)
        assert told(await drain(feed)) == ["Decision", "ToolResult", "Refunded.", "completed"]


async def test_it_goes_on_past_a_turn_whose_process_died(autojump_clock):
    storage = MemoryStorage()
    async with open_runtime(Agent(ScriptedModel("Yes.")), storage=storage) as rt:
        async with crashing(Agent(ScriptedModel(delay=1000)), storage) as doomed:
            await session(doomed).start("Hi")
        await session(rt).start("More")
        events = await drain(session(rt).events())
    assert told(events) == ["1:Hi", "interrupted", "2:More", "Yes.", "completed"]


async def test_it_tells_the_stored_end_of_a_turn_whose_run_did_not_hear_of_it(autojump_clock):
    storage = FlakyStorage()
    storage.lose_answer, storage.lost_as = once(End), LastingStorageError
    async with open_runtime(Agent(ScriptedModel("Yes.", delay=1)), storage=storage) as rt:
        await session(rt).start("Hi")
        assert told(await drain(session(rt).events())) == ["1:Hi", "Yes.", "completed"]


@pytest.mark.parametrize("after", ["", "x", -1, True, 1.0, "1.1", 2, "2.1.end", "9" * 20])
async def test_a_bad_position_is_refused(autojump_clock, after):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        await session(rt).append(dialogue(1))
        with pytest.raises(InvalidInputError, match="`after`"):
            await anext(session(rt).events(after))


async def test_closing_the_feed_or_the_runtime_ends_a_read(autojump_clock):
    async def read(feed):
        assert [event async for event in feed] == []

    async def read_until_closed(feed):
        with pytest.raises(ClosedError):
            await anext(feed)

    async with (
        trio.open_nursery() as tasks,
        open_runtime(Agent(ScriptedModel()), storage="memory://") as rt,
    ):
        tasks.start_soon(read, feed := session(rt).events())
        tasks.start_soon(read_until_closed, session(rt).events())
        await trio.sleep(1)
        with pytest.raises(ConflictError, match="Another task"):
            await anext(feed)
        await feed.aclose()
