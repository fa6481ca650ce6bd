"""`request_id` and `on_busy`."""

import anyio
import pytest

from runtime import (
    Agent,
    ConflictError,
    Limits,
    ModelError,
    SessionBusyError,
    StorageError,
    TurnCancelledError,
    open_runtime,
)
from runtime.storage.writes import Accept
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, call, first_piece, once, session, statuses, texts

pytestmark = pytest.mark.anyio


def down():
    return ModelError("down", kind="unavailable")


async def test_retries_across_a_restart_run_a_tool_once_and_store_the_question_once(sqlite):
    paid = []

    async def pay():
        paid.append(True)
        return "paid"

    model = ScriptedModel([call("pay"), ["half", down()], "Done.", "ok"])
    async with open_runtime(Agent(model, tools=[pay]), storage=sqlite) as rt:
        with pytest.raises(ModelError):
            await session(rt).send("Pay", request_id="r1")
    async with open_runtime(Agent(model, tools=[pay]), storage=sqlite) as rt:
        second, third = [await session(rt).send("Pay", request_id="r1") for _ in range(2)]
        assert (second, second.text, len(model.prompts), paid) == (third, "Done.", 3, [True])
        assert texts(await session(rt).history()) == ["Pay", "", "paid", "Done."]
        await session(rt).send("next")
        assert await session(rt).send("Pay", request_id="r1") == second
    assert model.prompts[2] == model.prompts[1]
    assert texts(model.prompts[3]) == ["Pay", "", "paid", "Done.", "next"]


@pytest.mark.parametrize("limits", [Limits(max_pending_per_session=1), Limits(max_pending=1)])
async def test_a_repeat_joins_the_open_turn_and_leaving_it_only_detaches(storage, limits):
    go = anyio.Event()
    model = ScriptedModel([["a", go, "b"]])
    async with open_runtime(Agent(model), storage=storage, limits=limits) as rt:
        await session(rt).start("q", request_id="r")
        async with session(rt).stream("q", request_id="r", on_busy="interrupt") as joined:
            assert await first_piece(joined) == "a"
        go.set()
        assert (await joined.result()).text == "ab"


async def test_many_at_once_with_one_id_make_one_turn_in_each_session(storage):
    model = ScriptedModel("a")
    async with open_runtime(Agent(model), storage=storage) as rt:
        async with anyio.create_task_group() as tasks:
            for name in "ab" * 10:
                tasks.start_soon(lambda name=name: session(rt, name).send("q", request_id="r"))
        assert [len(await session(rt, name).history()) for name in "ab"] == [2, 2]
    assert len(model.prompts) == 2


async def test_a_repeat_that_cannot_carry_on_says_why(storage):
    async with open_runtime(
        Agent(ScriptedModel([down(), ["a", anyio.Event()]])), storage=storage
    ) as rt:
        chat = session(rt)
        with pytest.raises(ModelError):
            await chat.send("q1", request_id="failed")
        with pytest.raises(ConflictError, match="another text"):
            await chat.send("other", request_id="failed")
        async with chat.stream("q2", request_id="left") as turn:
            await first_piece(turn)
        with pytest.raises(ConflictError, match="later turns"):
            await chat.send("q1", request_id="failed")
        with pytest.raises(TurnCancelledError):
            await chat.send("q2", request_id="left")
        assert await statuses(chat) == ["failed", "cancelled"]


async def test_a_new_attempt_of_a_refused_turn_is_sent_whole_without_the_suspects(storage):
    model = ScriptedModel(
        [["so", anyio.Event()], ModelError("no", kind="content_filter"), "a", "b"]
    )
    async with open_runtime(Agent(model), storage=storage) as rt:
        async with session(rt).stream("poison") as turn:
            await first_piece(turn)
        with pytest.raises(ModelError):
            await session(rt).send("q", request_id="r")
        await session(rt).send("q", request_id="r")
        await session(rt).send("next")
    assert [texts(prompt) for prompt in model.prompts[2:]] == [["q"], ["q", "a", "next"]]


async def test_a_retry_straight_after_an_uncertain_commit_succeeds():
    storage = FlakyStorage()
    storage.lose_answer = once(Accept)
    async with open_runtime(Agent(ScriptedModel("a")), storage=storage) as rt:
        with pytest.raises(StorageError):
            await session(rt).start("q", request_id="r")
        await (await session(rt).start("q", request_id="r")).result()
        assert texts(await session(rt).history()) == ["q", "a"]


async def test_on_busy_rejects_or_interrupts(storage):
    model = ScriptedModel([["so", anyio.Event()], "a"])
    limits = Limits(max_pending_per_session=2)
    async with open_runtime(Agent(model), storage=storage, limits=limits) as rt:
        await first_piece(await session(rt).start("q1", on_busy="reject"))
        with pytest.raises(SessionBusyError):
            await session(rt).send("no", on_busy="reject")
        await session(rt).start("q2")
        await session(rt).send("q3", on_busy="interrupt")
        assert await statuses(session(rt)) == ["cancelled", "cancelled", "completed"]
    assert texts(model.prompts[1]) == ["q1", "so", "q2\n\nq3"]
