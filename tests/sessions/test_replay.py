import pytest
import trio

from runtime import Agent, open_runtime
from runtime.sessions.pieces import Piece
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
            turn._feed.hear([Piece(1, 1, offset, 0, False, text)], False)
        turn._feed.hear([Piece(2, 1, 4, 0, False, "of another attempt")], False)
        assert [piece async for piece in turn.text()] == ["ab", "cd", "efgh"]
