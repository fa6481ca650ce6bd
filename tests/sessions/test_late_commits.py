"""A commit that lands after it has reported failure."""

import anyio
import pytest

from runtime import Agent, StorageError, Tool, ToolResultEvent, TurnCancelledError, open_runtime
from runtime.storage.resume_writes import Suspend
from runtime.storage.session_writes import Delete
from runtime.storage.writes import Accept, AddStep, Inspect
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, call, once, session

pytestmark = pytest.mark.trio


async def test_a_queued_turn_hears_of_a_late_commit_by_its_own_process(autojump_clock):
    storage, agent = FlakyStorage(), Agent(ScriptedModel([[anyio.Event()]]))
    async with (
        open_runtime(agent, storage=storage) as ahead,
        open_runtime(agent, storage=storage) as behind,
    ):
        await session(ahead).start("q1")
        chat = session(behind)
        queued = await chat.start("q2")
        storage.fail = once(Delete)
        with pytest.raises(StorageError):
            await chat.delete()
        await anyio.sleep(3)
        # A commit leaves no notice for its own process.
        await storage.commit(behind._services.process, [Delete(chat.key)])
        with anyio.fail_after(3), pytest.raises(TurnCancelledError, match="deleted"):
            await queued.result()


async def test_a_late_acceptance_leaves_the_turns_that_began_after_it_alone(autojump_clock):
    storage, lost, go_on = FlakyStorage(), [], anyio.Event()
    async with open_runtime(Agent(ScriptedModel([[go_on, "a1"]])), storage=storage) as rt:
        chat = session(rt)
        storage.fail = lambda writes: not lost and not lost.extend(writes)
        with pytest.raises(StorageError):
            await chat.start("q1", request_id="r1")
        turn = await chat.start("q1", request_id="r1")
        await storage.commit(rt._services.process, lost)
        go_on.set()
        assert (await turn.result()).text == "a1"


async def test_a_reader_misses_no_result_whose_commit_was_uncertain(autojump_clock):
    async def wait(seconds: int) -> str:
        await anyio.sleep(seconds)
        return f"waited {seconds}"

    def has_first_result(writes):
        steps = (each.message for each in writes if isinstance(each, AddStep))
        return any(step and step.text == "waited 1" for step in steps)

    storage = FlakyStorage()
    storage.lose_answer = has_first_result
    model = ScriptedModel([[call("wait", "c1", seconds=1), call("wait", "c2", seconds=2)], "a1"])
    async with open_runtime(Agent(model, tools=[wait]), storage=storage, resume=True) as rt:
        turn = await session(rt).start("q1")
        results = [each.text async for each in turn if isinstance(each, ToolResultEvent)]
        assert results == ["waited 1", "waited 2"]


@pytest.mark.parametrize(("fault", "status"), [("lose_answer", "waiting"), ("fail", "interrupted")])
async def test_after_an_uncertain_wait_a_handle_tells_what_was_stored(
    autojump_clock, fault, status
):
    async def refund() -> str:
        return "refunded"

    storage = FlakyStorage()
    setattr(storage, fault, once(Suspend))
    agent = Agent(ScriptedModel([call("refund")]), tools=[Tool(refund, approval=True)])
    async with open_runtime(agent, storage=storage) as rt:
        turn = await session(rt).start("q1")
        with anyio.fail_after(5):
            await turn.pending()
        assert turn.status == (await session(rt).history())[0].status == status


async def test_a_send_whose_acceptance_was_uncertain_does_not_cancel_its_turn(autojump_clock):
    storage = FlakyStorage()
    async with open_runtime(Agent(ScriptedModel()), storage=storage, resume=True) as rt:

        def lose_acceptance(writes):
            accepted = [each for each in writes if isinstance(each, Accept)]
            for write in accepted:
                rt._services.submit(Inspect(write.key))
            return bool(accepted)

        storage.lose_answer = lose_acceptance
        # The next commit races with the caller and the run, in an order that trio draws.
        for number in range(60):
            chat = session(rt, f"chat-{number}")
            with pytest.raises(StorageError):
                await chat.send("q1")
            assert (await (await chat.turn(1)).result()).text == "You said: q1"


async def test_failing_writes_have_only_their_own_session_inspected_again(autojump_clock):
    storage, inspected, go_on = FlakyStorage(), set(), anyio.Event()

    def fail_noisy(writes):
        inspected.update(each.key.tenant for each in writes if isinstance(each, Inspect))
        return any(each.key.tenant == "noisy" and not isinstance(each, Inspect) for each in writes)

    async with open_runtime(Agent(ScriptedModel([[go_on, "a"]] * 2)), storage=storage) as rt:
        quiet = await session(rt).start("q")
        await session(rt, tenant="noisy").start("q")
        storage.fail = fail_noisy
        with pytest.raises(StorageError):
            await session(rt, tenant="noisy").rename("title")
        await anyio.sleep(40)
        assert inspected == {"noisy"}
        inspected.clear()
        await anyio.sleep(10)
        assert not inspected
        # The release of a claim whose run has given up fails too.
        storage.fail = lambda writes: False
        storage.lose_answer = once(Accept)
        with pytest.raises(StorageError):
            await session(rt, "orphan", tenant="noisy").start("q")
        storage.fail = fail_noisy
        await anyio.sleep(1)
        assert "acme" not in inspected
        storage.fail = lambda writes: False
        go_on.set()
        assert (await quiet.result()).text == "a"
