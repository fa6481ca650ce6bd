"""One process at a time summarizes a session."""

import anyio
import pytest

from runtime.testing import ScriptedModel
from tests.jobs.kit import LeaseStorage
from tests.jobs.test_summarizer import cut, runtime
from tests.kit import dialogue, session

pytestmark = pytest.mark.trio


async def test_a_caller_waits_for_the_other_process_and_adds_only_what_is_new(autojump_clock):
    storage, slow, other = LeaseStorage(), ScriptedModel([[30, "FIRST"]]), ScriptedModel("SECOND")
    async with runtime(slow, storage) as a, runtime(other, storage) as b:
        await cut(session(a))
        await slow.wait_for_calls(1)
        await session(b).append(dialogue(10, first=20))
        assert await session(b).summarize() == "SECOND"
        assert anyio.current_time() >= 30
    assert ["FIRST" in prompt.messages[-1].text for prompt in other.prompts] == [True]


async def test_a_sweep_leaves_a_session_to_its_holder_and_takes_over_when_that_closes(
    autojump_clock, caplog
):
    storage, stuck, other = LeaseStorage(), ScriptedModel([[999, "A"]]), ScriptedModel("B")
    async with runtime(other, storage) as b:
        async with runtime(stuck, storage) as a:
            await cut(session(a))
            await anyio.sleep(70)
            assert not other.prompts
        await anyio.sleep(20)
        assert await session(b).summary() == "B"
    assert not caplog.records


async def test_a_dead_holder_blocks_a_summary_only_until_it_is_given_up(autojump_clock):
    storage = LeaseStorage()
    async with runtime(ScriptedModel("S"), storage) as rt:
        chat = session(rt)
        await chat.append(dialogue(20))
        await storage.beat(7)
        await storage.take_lease(f"summary:{(await storage.session(chat.key)).id}", 7)
        assert await chat.summarize() == "S"
        assert 10 <= anyio.current_time() <= 13


async def test_a_release_that_fails_is_tried_until_it_gets_through(autojump_clock):
    storage = LeaseStorage(failing_releases=3)
    async with runtime(ScriptedModel("A"), storage) as a, runtime(ScriptedModel("B"), storage) as b:
        await session(a).append(dialogue(20))
        assert await session(a).summarize() == "A"
        await session(b).append(dialogue(20))
        with anyio.fail_after(5):
            assert await session(b).summarize() == "B"
