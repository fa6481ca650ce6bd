import pytest
import trio

from runtime import Agent, ClosedError, open_runtime
from runtime.sessions.relay import Fragment
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import session

pytestmark = pytest.mark.trio


class CountedStorage(MemoryStorage):
    reads = 0

    async def turns(self, session_id, first, last):
        self.reads += 1
        return await super().turns(session_id, first, last)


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
