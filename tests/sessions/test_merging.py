"""A burst of messages gets one answer, and a correction steers a running turn."""

import anyio
import pytest

from runtime import (
    Agent,
    Approval,
    ConflictError,
    Handler,
    InvalidInputError,
    Limits,
    ModelError,
    Resume,
    Tool,
    TurnCancelledError,
    open_runtime,
)
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from runtime.transfer.documents import BadLineError
from tests.kit import Connection, call, crashing, first_piece, session, statuses, texts
from tests.transfer.kit import dump, load

MERGE = {"on_busy": "merge"}
HELD = {"on_busy": "merge", "quiet": 60}


@pytest.fixture
def clock(autojump_clock, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: round((1 + autojump_clock.current_time()) * 1e9))
    return autojump_clock


class Till:
    """A refund that stops between the charge and its record."""

    def __init__(self):
        self.charged, self.go, self.log = anyio.Event(), anyio.Event(), []

    async def refund(self) -> str:
        self.log.append("charged")
        self.charged.set()
        await self.go.wait()
        self.log.append("recorded")
        return "Refunded."


@pytest.mark.anyio
async def test_a_burst_delivered_twice_to_two_processes_gets_one_answer(database):
    model, turns = ScriptedModel("One answer."), []

    async def deliver(rt, number):
        quiet = 60 if number < 4 else 0.01  # However slow the machine is, the burst is one.
        chat = session(rt)
        turns.append(await chat.start(f"m{number}", request_id=str(number), quiet=quiet, **MERGE))

    async with (
        open_runtime(Agent(model), storage=database) as one,
        open_runtime(Agent(model), storage=database) as two,
    ):
        for number in range(5):
            async with anyio.create_task_group() as tasks:
                for rt in (one, two) if number % 2 else (two, one):
                    tasks.start_soon(deliver, rt, number)
        replies = [await turn.result() for turn in turns]
        assert await statuses(session(one)) == ["merged"] * 4 + ["completed"]
        assert (await session(two).send("m0", request_id="0", **MERGE)).is_repeat
    assert {(each.text, each.turn) for each in replies} == {("One answer.", 5)}
    assert sorted(each.is_repeat for each in replies) == [False] + [True] * 9
    assert [texts(prompt) for prompt in model.prompts] == [["m0\n\nm1\n\nm2\n\nm3\n\nm4"]]


@pytest.mark.anyio
async def test_a_correction_waits_for_the_tool_and_steers_the_next_model_call(storage):
    till, model = Till(), ScriptedModel([call("refund"), "To the card."])
    async with open_runtime(Agent(model, tools=[till.refund]), storage=storage) as rt:
        chat = session(rt)
        first = await chat.start("Refund it.", **MERGE)
        await till.charged.wait()
        second, third = await chat.start("Wait.", **MERGE), await chat.start("By card.", **MERGE)
        end = [event async for event in second][-1]
        assert (end.status, end.reply, end.error, second.merged_into) == ("merged", None, None, 3)
        assert first.status == "running"
        till.go.set()
        assert await first.result() == await second.result() == await third.result()
        assert [piece async for piece in first.text()] == []
        assert [each.is_repeat for each in (first, second, third)] == [True, True, False]
        assert [hit.turn for hit in await rt.scope("acme", "u1").search("wait")] == [2]
    assert till.log == ["charged", "recorded"]
    prompt = texts(model.prompts[-1])
    assert (prompt[0], prompt[2], prompt[-1]) == ("Refund it.", "Refunded.", "Wait.\n\nBy card.")
    assert len(model.prompts) == 2


@pytest.mark.anyio
async def test_a_streaming_answer_finishes_and_other_turns_do_not_give_way():
    go = anyio.Event()
    model = ScriptedModel([["A", go, "1"], "A2", "A3"])
    async with open_runtime(Agent(model), storage="memory://") as rt:
        turns = [await session(rt).start("q1", **MERGE)]
        await first_piece(turns[0])
        turns += [await session(rt).start("q2"), await session(rt).start("q3", **MERGE)]
        go.set()
        replies = [await turn.result() for turn in turns]
    assert [(r.text, r.is_repeat) for r in replies] == [(a, False) for a in ("A1", "A2", "A3")]


@pytest.mark.anyio
@pytest.mark.parametrize("has_handler", [False, True])
async def test_a_turn_that_only_waits_for_a_slot_gives_way_at_once(has_handler):
    go, model = anyio.Event(), ScriptedModel("Ok.")

    async def body(turn):
        async with turn.model_slot():
            return "Ok."

    agent = Handler(body) if has_handler else Agent(model)
    async with open_runtime(agent, storage="memory://", limits=Limits(max_concurrency=1)) as rt:
        hog = await session(rt, "hog").start("q", agent=Agent(ScriptedModel([["A", go]])))
        await first_piece(hog)
        first = await session(rt).start("a", **MERGE)
        await anyio.wait_all_tasks_blocked()
        await session(rt).start("b", **MERGE)
        assert [event.status async for event in first] == ["merged"]
        go.set()
        assert (await first.result()).turn == 2


@pytest.mark.anyio
async def test_a_handler_gives_way_after_its_step_and_before_its_slot():
    till = Till()

    async def body(turn):
        if turn.number == 1:
            await turn.step("refund", till.refund)
        async with turn.model_slot():
            return turn.messages[-1].text

    async with open_runtime(Handler(body), storage="memory://") as rt:
        first = await session(rt).start("a", **MERGE)
        await till.charged.wait()
        await session(rt).start("b", **MERGE)
        till.go.set()
        assert (await first.result()).text == "a\n\nb"
    assert till.log == ["charged", "recorded"]


@pytest.mark.trio
@pytest.mark.parametrize(("count", "asked_at"), [(1, [2]), (3, [5]), (9, [10, 14])])
async def test_quiet_holds_a_burst_back_for_five_periods_at_most(clock, count, asked_at):
    def answer(prompt):
        times.append(anyio.current_time() - began)
        return "Ok."

    times, began = [], anyio.current_time()
    async with open_runtime(Agent(ScriptedModel(answer)), storage="memory://") as rt:
        for number in range(count):
            await anyio.sleep_until(began + 1.5 * number)
            turn = await session(rt).start("m", quiet=2, **MERGE)
        await turn.result()
    assert times == pytest.approx(asked_at, abs=0.1)


@pytest.mark.anyio
async def test_a_burst_is_not_refused_for_its_size_and_closing_does_not_wait_for_quiet():
    model, limits = ScriptedModel("Ok."), Limits(max_pending_per_session=1)
    async with (
        open_runtime(Agent(model), storage="memory://", limits=limits) as rt,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(15):
            tasks.start_soon(lambda: session(rt).start("m", **HELD))
    assert [prompt.messages[-1].text.count("m") for prompt in model.prompts] == [15]


@pytest.mark.anyio
async def test_a_burst_shares_the_fate_of_its_last_turn_and_stays_in_the_prompt():
    model = ScriptedModel([ModelError("Down.", kind="unavailable", retryable=False), "Ok."])
    async with open_runtime(Agent(model), storage="memory://") as rt:
        chat = session(rt)
        first, second = await chat.start("a", **HELD), await chat.start("b", **HELD)
        await second.cancel()
        with pytest.raises(TurnCancelledError):
            await first.result()
        third = await chat.start("c", **HELD)
        await chat.start("d", request_id="d", **MERGE)
        with pytest.raises(ModelError):
            await third.result()
        assert not (await chat.send("d", request_id="d", **MERGE)).is_repeat
        assert (await third.result()).text == "Ok."
    assert texts(model.prompts[-1]) == ["a\n\nb\n\nc\n\nd"]


@pytest.mark.trio
@pytest.mark.parametrize("resume", [False, Resume()])
async def test_a_message_whose_process_died_is_answered_with_the_next(clock, resume):
    storage, model = MemoryStorage(), ScriptedModel("Ok.")
    async with crashing(Agent(model), storage, resume=resume) as rt:
        await session(rt).start("a", **HELD)
    async with open_runtime(Agent(model), storage=storage, resume=resume) as rt:
        assert not (await session(rt).send("b", **MERGE)).is_repeat
        assert await statuses(session(rt)) == ["merged", "completed"]
    assert [texts(prompt) for prompt in model.prompts] == [["a\n\nb"]]


@pytest.mark.anyio
@pytest.mark.parametrize(("on_busy", "status"), [("merge", "merged"), ("queue", "cancelled")])
async def test_writing_again_refuses_the_calls_that_are_the_users_to_decide(on_busy, status):
    till, model = Till(), ScriptedModel([call("refund"), "Fine."])
    agent = Agent(model, tools=[Tool(till.refund, approval=Approval(by="user"))])
    async with open_runtime(agent, storage="memory://") as rt:
        first = await session(rt).start("Refund it.", on_busy=on_busy)
        [pending] = await first.pending()
        assert (await session(rt).send("No, keep it.", **MERGE)).text == "Fine."
        with pytest.raises(ConflictError, match=status):
            await first.approve(pending.id)
    result = model.prompts[-1].messages[2]
    assert result.is_error
    assert ("denied" if on_busy == "merge" else "not run") in result.text
    assert till.log == []


@pytest.mark.anyio
async def test_a_turn_that_was_overtaken_does_not_begin_to_wait_for_its_user():
    go = anyio.Event()
    model = ScriptedModel([["Sure.", go, call("refund")], "Fine."])
    agent = Agent(model, tools=[Tool(Till().refund, approval=Approval(by="user"))])
    async with open_runtime(agent, storage="memory://") as rt:
        first = await session(rt).start("Refund it.", **MERGE)
        await first_piece(first)
        await session(rt).start("No, keep it.", **MERGE)
        go.set()
        assert (await first.result()).text == "Fine."


@pytest.mark.anyio
@pytest.mark.parametrize("asks_user_too", [False, True])
async def test_a_call_that_the_host_must_decide_holds_the_burst_up(asks_user_too):
    till = Till()
    till.go.set()
    calls = [call("refund"), *[call("ask", "c2")] * asks_user_too]
    tools = [Tool(till.refund, approval=True), Tool.from_schema("ask", "Ask.", {"type": "object"})]
    agent = Agent(ScriptedModel([calls, "Done."]), tools=tools)
    async with open_runtime(agent, storage="memory://") as rt:
        first = await session(rt).start("Refund it.", **MERGE)
        pending = await first.pending()
        later = [await session(rt).start(text, **MERGE) for text in ("Hello?", "Anyone?")]
        assert await statuses(session(rt)) == ["waiting", "merged", "queued"]
        await first.approve(pending[0].id)
        assert [(await each.result()).turn for each in (first, *later)] == [3, 3, 3]
    assert till.log == ([] if asks_user_too else ["charged", "recorded"])


@pytest.mark.anyio
async def test_a_burst_survives_an_export_and_a_fork():
    source, copy, agent = MemoryStorage(), MemoryStorage(), Agent(ScriptedModel("Ok."))
    async with open_runtime(agent, storage=source) as rt:
        await session(rt).send("old")
        await session(rt).start("a", replace=1, **HELD)
        await session(rt).send("b", **MERGE)
    data = await dump(source)
    for bad in (b',"merged_into":2', b""):
        with pytest.raises(BadLineError, match="merged"):
            await load(copy, data.replace(b',"merged_into":3', bad))
    assert await load(copy, data) == ["new"]
    async with open_runtime(agent, storage=copy) as rt:
        assert (await (await session(rt).turn(2)).result()).turn == 3
        assert (await (await (await session(rt).fork("all")).turn(1)).result()).turn == 2
        part = await session(rt).fork("part", before=3)
        assert await statuses(part) == ["cancelled"]
        assert texts(await part.preview("c")) == ["a\n\nc"]


@pytest.mark.anyio
async def test_what_cannot_merge_is_refused():
    async with open_runtime(Agent(ScriptedModel()), storage=Connection(MemoryStorage(), 1)) as rt:
        for quiet in (-1, 61, float("nan"), "1", True):
            with pytest.raises(InvalidInputError, match="from 0 to 60"):
                await session(rt).send("a", quiet=quiet, **MERGE)
        with pytest.raises(InvalidInputError, match="needs on_busy"):
            await session(rt).send("a", quiet=1)
        with pytest.raises(ConflictError, match="earlier release"):
            await session(rt).send("a", **MERGE)


@pytest.mark.trio
@pytest.mark.parametrize("leaving", [0, 1], ids=["even callers leave", "odd callers leave"])
async def test_the_callers_of_a_burst_share_the_reads_that_find_its_answer(clock, leaving):
    link, replies, scopes = Connection(MemoryStorage()), [], []

    async def wait(turn):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            replies.append(await turn.result())

    async with open_runtime(Agent(ScriptedModel("Ok.")), storage=link) as rt:
        async with anyio.create_task_group() as tasks:
            for _ in range(60):
                tasks.start_soon(wait, await session(rt).start("m", **HELD))
                await anyio.wait_all_tasks_blocked()
            for scope in scopes[leaving::2]:
                scope.cancel()
            await anyio.wait_all_tasks_blocked()
            replies.append(await session(rt).send("m", **MERGE))
        assert not session(rt)._parts.followers.walks
    assert {(each.text, each.turn) for each in replies} == {("Ok.", 61)}
    assert sorted(each.is_repeat for each in replies) == [False] + [True] * 30
    assert link.calls["turns"] < 4 * 60
