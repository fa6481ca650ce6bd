from types import SimpleNamespace

import pytest
import trio

from runtime import Agent, ClosedError, Tool, open_runtime
from runtime.sessions.relay import Fragment
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import call, session

pytestmark = pytest.mark.trio


class CountedStorage(MemoryStorage):
    reads = 0

    async def turns(self, *span):
        self.reads += 1
        return await super().turns(*span)


async def test_a_reader_polls_less_while_nothing_changes(autojump_clock):
    storage, agent = CountedStorage(), Agent(ScriptedModel(delay=60))
    async with (
        open_runtime(agent, storage=storage) as one,
        open_runtime(agent, storage=storage) as two,
    ):
        await session(one).start("Hi")
        await (await session(two).turn(1)).result()
        assert trio.current_time() < 60.6
    assert storage.reads < 135


async def test_repeated_and_missing_pieces_leave_the_text_whole(autojump_clock):
    storage, agent = MemoryStorage(), Agent(ScriptedModel("abcdefgh", delay=1))
    async with (
        open_runtime(agent, storage=storage) as one,
        open_runtime(agent, storage=storage) as two,
    ):
        await session(one).start("Hi")
        turn = await session(two).turn(1)
        for offset, text in ((0, "ab"), (0, "ab"), (1, "bcd"), (5, "fg")):
            turn._feed.feed.receive([Fragment(1, 1, offset, 0, False, text)], False)
        turn._feed.feed.receive([Fragment(2, 1, 4, 0, False, "of another attempt")], False)
        assert [piece async for piece in turn.text()] == ["ab", "cd", "efgh"]


async def test_waits_that_are_shorter_than_a_poll_still_come_to_the_end(autojump_clock):
    storage, agent = MemoryStorage(), Agent(ScriptedModel("Done", delay=10))
    async with (
        open_runtime(agent, storage=storage) as one,
        open_runtime(agent, storage=storage) as two,
    ):
        await session(one).start("Hi")
        turn = await session(two).turn(1)
        while turn.status.is_open:
            assert trio.current_time() < 11
            with trio.move_on_after(0.3):
                await turn.result()


async def test_text_that_died_with_its_attempt_is_not_continued_by_the_next(autojump_clock):
    storage, agent = MemoryStorage(), Agent(ScriptedModel([[999, "never"], "Whole"]))
    async with open_runtime(agent, storage=storage) as two:
        async with open_runtime(agent, storage=storage) as one:
            await session(one).start("Hi", request_id="r")
            turn = await session(two).turn(1)
            turn._feed.feed.receive([Fragment(1, 1, 0, 0, False, "Who")], False)
        await session(two).send("Hi", request_id="r")
        pieces = turn.text()
        assert await anext(pieces) == "Who"
        with pytest.raises(ClosedError):
            await anext(pieces)


async def test_many_readers_of_a_turn_share_one_poll_which_reads_only_new_rows(autojump_clock):
    class RowCounting(CountedStorage):
        rows = 0

        async def turns(self, *span):
            found = await super().turns(*span)
            self.rows += sum(len(turn.rows) for turn in found)
            return found

    async def look() -> str:
        return "found"

    storage = RowCounting()
    agent = Agent(ScriptedModel([call("look"), [60, "Done"]]), tools=[look])
    async with (
        open_runtime(agent, storage=storage) as one,
        open_runtime(agent, storage=storage) as two,
    ):
        await session(one).start("Hi")
        await trio.sleep(1)
        turns = [await session(two).turn(1) for _ in range(300)]
        storage.reads = storage.rows = 0
        async with trio.open_nursery() as readers:
            for turn in turns:
                readers.start_soon(turn.result)
    assert (storage.reads < 135, storage.rows) == (True, 1)


async def test_a_read_does_not_wait_for_a_poll_by_each_idle_reader(autojump_clock):
    async def refund() -> str:
        return "done"

    agent = Agent(ScriptedModel([call("refund"), "Done"]), tools=[Tool(refund, approval=True)])
    async with open_runtime(agent, storage=MemoryStorage()) as rt, trio.open_nursery() as readers:
        turn = await session(rt).start("Hi")
        [pending] = await turn.pending()
        for _ in range(50):
            readers.start_soon((await session(rt).turn(1)).result)
        await trio.sleep(10)
        began = trio.current_time()
        assert await turn.pending() == [pending]
        assert trio.current_time() == began
        readers.cancel_scope.cancel()


async def test_a_read_does_not_wait_for_idle_readers_that_listen_to_a_relay(autojump_clock):
    storage, agent = MemoryStorage(), Agent(ScriptedModel(delay=60))
    async with (
        open_runtime(agent, storage=storage) as one,
        open_runtime(agent, storage=storage) as two,
        trio.open_nursery() as readers,
    ):
        await session(one).start("Hi")
        turn = await session(two).turn(1)
        follower = turn._feed.feed
        follower._relay = SimpleNamespace(up=True, follow=lambda *_: None)
        for _ in range(3):
            readers.start_soon(turn.result)
        await trio.sleep(0.1)
        began = trio.current_time()
        await follower.read()
        assert trio.current_time() == began
        readers.cancel_scope.cancel()
