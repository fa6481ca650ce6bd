"""A redelivered message is stored once, and its reply is delivered once."""

import anyio
import pytest

from runtime import Agent, ConflictError, Resume, Tool, open_runtime
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import Connection, call, crashing, session, texts


def says(text, role="user"):
    return [{"role": role, "content": text}]


@pytest.mark.anyio
async def test_only_the_call_that_began_the_turn_is_no_repeat(storage):
    go = anyio.Event()
    async with open_runtime(Agent(ScriptedModel([[go, "Hi."]])), storage=storage) as rt:
        chat = session(rt)
        first, second = [await chat.start("q", request_id="r") for _ in range(2)]
        go.set()
        replies = [await each.result() for each in (first, second, await chat.turn(1))]
        replies.append(await chat.send("q", request_id="r"))
        assert [each.is_repeat for each in replies] == [False, True, True, True]
        assert replies[0] == replies[1]
        ends = [[event async for event in each][-1] for each in (first, second)]
        assert [each.reply.is_repeat for each in ends] == [False, True]


@pytest.mark.trio
async def test_a_repeat_that_carries_on_a_dead_turn_delivers_it(autojump_clock):
    storage, stuck = MemoryStorage(), ScriptedModel([[1000, "Never."]])
    async with crashing(Agent(stuck), storage) as rt:
        await session(rt).start("q", request_id="r")
    async with open_runtime(Agent(ScriptedModel("Hi.")), storage=storage) as rt:
        turns = [await session(rt).start("q", request_id="r") for _ in range(2)]
        assert [(await each.result()).is_repeat for each in turns] == [False, True]


@pytest.mark.trio
@pytest.mark.parametrize("has_on_resume", [True, False])
async def test_on_resume_takes_over_from_a_sender_that_still_listens(autojump_clock, has_on_resume):
    async def pay() -> str:
        return "paid"

    async def deliver(key, turn):
        heard.append((await turn.result()).is_repeat)

    heard, model = [], ScriptedModel([call("pay"), "Paid.", "Hi."])
    resume = Resume(on_resume=deliver if has_on_resume else None)
    agent = Agent(model, tools=[Tool(pay, approval=True)])
    async with open_runtime(agent, storage="memory://", resume=resume) as rt:
        waiting = await session(rt).start("Pay.")
        [pending] = await waiting.pending()
        adopted = await session(rt).start("Hello.")
        await anyio.sleep(1)
        await waiting.approve(pending.id)
        assert not (await waiting.result()).is_repeat
        assert (await adopted.result()).is_repeat == has_on_resume
    assert heard == [False] * has_on_resume


@pytest.mark.anyio
async def test_an_append_is_stored_once(database):
    async with open_runtime(Agent(ScriptedModel("Ok.")), storage=database) as rt:
        chat = session(rt)
        updates = [(says("a"), "1"), (says("b", "assistant"), "2"), (says("a"), "3")]
        for is_new in (True, False):
            for messages, request_id in updates:
                assert await chat.append(messages, request_id=request_id) == is_new
            await chat.send("a", request_id="4")
        assert texts(await chat.history()) == ["a", "b", "a", "a", "Ok."]
        with pytest.raises(ConflictError, match="other messages"):
            await chat.append(says("c"), request_id="1")
        with pytest.raises(ConflictError, match="was appended"):
            await chat.send("a", request_id="1")


@pytest.mark.anyio
@pytest.mark.parametrize("request_id", ["r", None])
async def test_a_question_that_was_saved_and_then_asked_keeps_its_id(request_id):
    async with open_runtime(Agent(ScriptedModel("Ok.")), storage="memory://") as rt:
        chat = session(rt)
        assert await chat.append(says("q"), request_id="r", author="Dana")
        assert (await chat.send("q", request_id=request_id, author="Dana")).text == "Ok."
        assert not await chat.append(says("q"), request_id="r", author="Dana")
        assert (await chat.send("q", request_id="r", author="Dana")).is_repeat
        assert texts(await chat.history()) == ["q", "Ok."]


@pytest.mark.anyio
async def test_a_result_is_not_parted_from_its_call():
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        await session(rt).append(says("q"), request_id="1")
        with pytest.raises(ConflictError, match="together"):
            await session(rt).append(says("done", "tool"), request_id="2")


@pytest.mark.anyio
async def test_an_append_has_no_id_beside_format_1():
    async with open_runtime(Agent(ScriptedModel()), storage=Connection(MemoryStorage(), 1)) as rt:
        with pytest.raises(ConflictError, match="earlier release"):
            await session(rt).append(says("q"), request_id="1")
