import pytest

from runtime import Agent, open_runtime
from runtime.sessions.store import Tail, extend_tail, verify_tail
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session


@pytest.mark.trio
async def test_a_tail_that_revisions_cut_back_past_its_landmark_loses_no_turn():
    storage = MemoryStorage()
    async with open_runtime(Agent(ScriptedModel("a")), storage=storage) as rt:
        await session(rt).append(dialogue(6))
        record = await storage.session(session(rt).key)
    tail, _ = await extend_tail(storage, Tail.empty(record), 4, 100)
    for revision in (1, 2):
        tail = tail.valid_for(record._replace(revision=revision))
    tail, _ = await verify_tail(storage, tail, 6, 100)
    tail, _ = await extend_tail(storage, tail, 6, 100)
    assert [turn.number for turn in tail.turns] == [1, 2, 3, 4, 5, 6]
