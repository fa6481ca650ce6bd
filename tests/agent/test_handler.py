"""A body of the host's own gets all that the built-in loop gets."""

import json
import threading
from contextlib import suppress

import anyio
import pytest
from pydantic import BaseModel

from runtime import (
    Agent,
    Attachment,
    ClosedError,
    ConflictError,
    Handler,
    InvalidInputError,
    Limits,
    ModelError,
    OutcomeUnknownError,
    RateLimit,
    RollingSummary,
    SlidingWindow,
    TurnCancelledError,
    Usage,
    open_runtime,
)
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import Connection, call, first_piece, session, texts
from tests.transfer.kit import dump, load

pytestmark = pytest.mark.anyio


def running(body, storage="memory://", limits=None, resume=False, **settings):
    return open_runtime(Handler(body, **settings), storage=storage, limits=limits, resume=resume)


async def echo(turn):
    return f"You said: {turn.question}"


async def test_a_handler_and_an_agent_share_a_session():
    seen = []

    async def body(turn):
        seen.append((turn.key.user, turn.number, turn.context, turn.system, texts(turn.messages)))
        turn.keep("secret", "hunter2")
        turn.reasoning("Hm.")
        turn.text("Two")
        turn.report_usage(Usage(3, 4), "m")

    model = ScriptedModel(["One", "Three"])
    async with running(body, system="Be brief.") as rt:
        chat = session(rt)
        await chat.send("1", agent=Agent(model))
        assert texts(await chat.preview("2")) == ["Be brief.", "1", "One", "2"]
        reply = await chat.send("2", context="ctx", instructions="In English.")
        await chat.send("3", agent=Agent(model))
        assert "hunter2" not in repr((await chat.history(), model.prompts))
        assert await rt.scope("acme", "u1").search("hunter2") == []
        assert (await chat.history())[3].reasoning == "Hm."
    system = "Be brief.\n\nIn English."
    assert seen == [("u1", 2, "ctx", system, [system, "1", "One", "2"])]
    assert (reply.text, reply.usage) == ("Two", Usage(3, 4))
    assert texts(model.prompts[1]) == ["1", "One", "2", "Two", "3"]


async def test_a_retry_gets_a_steps_result_and_knows_when_there_is_none(database):
    ran = []

    def work(name):
        ran.append(name)
        if name != "done" and ran.count(name) == 1:
            raise OSError(name)
        return (name, threading.current_thread() is threading.main_thread())

    async def body(turn):
        done = await turn.step("done", work, "done")
        safe = await turn.step("safe", work, "safe", repeatable=True)
        with suppress(OutcomeUnknownError):
            await turn.step("unsafe", work, "unsafe")
        return [done, safe]

    for name in ("safe", "unsafe"):
        async with running(body, database) as rt:
            with pytest.raises(OSError, match=name):
                await session(rt).send("Go", request_id="r")
    async with running(body, database) as rt:
        reply = await session(rt).send("Go", request_id="r")
    assert json.loads(reply.text) == [["done", False], ["safe", False]]
    assert ran == ["done", "safe", "safe", "unsafe"]


async def test_events_have_the_same_positions_live_and_stored(sqlite):
    async def body(turn):
        turn.text("a")
        await turn.step("one", str, 1)
        turn.keep("k", 1)
        turn.text("b")
        await turn.begin_round([call("f", "c1"), call("f", "c2")])
        turn.text("c")
        await turn.start_call("c1")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(turn.finish_call, "c1", "r1")
            await anyio.lowlevel.checkpoint()
            turn.text("d")
        await turn.finish_call("c2", "r2", is_error=True)
        turn.text("e")
        await turn.step("two", str, 2)
        turn.text("f")
        turn.keep("k", 2)

    async with running(body, sqlite) as rt:
        turn = await session(rt).start("Go")
        live = [event async for event in turn.events()]
        assert (await turn.result()).text == "ef"
    async with running(body, sqlite) as rt:
        turn = await session(rt).turn(1)
        for at, event in enumerate(live):
            rest = [each async for each in turn.events(after=event.position)]
            assert said(rest) == said(live[at + 1 :])
    assert said(live) in ("abcr1dr2ef", "abcdr1r2ef")


def said(events):
    return "".join(getattr(event, "text", "") for event in events)


async def test_kept_values_follow_the_window_and_survive_an_export():
    seen, storage, copy = [], MemoryStorage(), MemoryStorage()

    async def body(turn):
        seen.append(([each.kept("n") for each in turn.turns], await turn.find_kept("n")))
        turn.keep("n", turn.number)
        await turn.flush()
        if turn.question == "fail":
            await turn.begin_round([call("f")])
            raise KeyError
        turn.text("ok")

    async with running(body, storage, memory=SlidingWindow(5)) as rt:
        for text in ("1", "2", "fail", "4"):
            with suppress(KeyError):
                await session(rt).send(text)
    assert seen[2:] == [([[1], [2], []], [2]), ([[], []], [2])]
    await load(copy, await dump(storage))
    async with running(body, copy) as rt:
        await session(rt).send("5")
        await session(rt).delete()
        await session(rt).send("1")
    assert seen[4:] == [([[1], [2], [], [4], []], [4]), ([[]], [])]


async def test_a_call_that_was_cut_short_is_not_run_again():
    results = []

    async def body(turn):
        if not turn.calls:
            await turn.begin_round([call("f", name) for name in ("done", "cut", "safe")])
            for each in turn.calls:
                await turn.start_call(each.id)
            await turn.finish_call("done", {"paid": 5})
            raise OSError
        assert texts(turn.turns[-1]) == ["Go", "", '{"paid":5}']
        for each in turn.calls:
            result = await turn.start_call(each.id, repeatable=each.id == "safe")
            results.append(result and result.text)
        return "ok"

    async with running(body) as rt:
        with suppress(OSError):
            await session(rt).send("Go", request_id="r")
        await session(rt).send("Go", request_id="r")
    assert results == ['{"paid":5}', UNKNOWN_OUTCOME, None]


async def test_a_call_can_wait_twice_after_it_has_started_even_if_the_body_hides_it(sqlite):
    states = []

    async def body(turn):
        if not turn.calls:
            await turn.begin_round([call("f")])
        states.append(turn.calls[0].state)
        assert await turn.start_call("c1") is None
        turn.keep("waits", 1)
        if len(turn.kept("waits")) < 3:
            with suppress(Exception):
                await turn.wait_for(approvals=["c1"])
            return "This is ignored."
        await turn.finish_call("c1", "ran")
        return "ok"

    async with running(body, sqlite) as rt:
        [first] = await (await session(rt).start("Go")).pending()
    async with running(body, sqlite) as rt:
        turn = await session(rt).turn(1)
        await turn.approve(first.id)
        [second] = await turn.pending()
        assert second.id != first.id
        await turn.approve(second.id)
        assert (await turn.result()).text == "ok"
    assert states == ["not_started", "approved", "approved"]


async def test_a_hand_over_lets_a_step_finish_and_another_runtime_carry_on(sqlite):
    entered, ran = anyio.Event(), []

    async def work():
        rt.begin_shutdown()
        entered.set()
        await anyio.lowlevel.checkpoint()
        ran.append(1)

    async def body(turn):
        turn.text("Paid. ")
        await turn.step("pay", work)
        async with turn.model_slot():
            turn.text("Bye.")

    async with running(body, sqlite, resume=True) as rt:
        await session(rt).start("Go")
        await entered.wait()
    async with running(body, sqlite, resume=True) as rt:
        assert (await (await session(rt).turn(1)).result()).text == "Paid. Bye."
    assert ran == [1]


async def test_slots_are_bounded_nest_and_are_never_leaked():
    inside = peak = 0

    async def body(turn):
        nonlocal inside, peak
        async with turn.model_slot("m", rate_limit=RateLimit(max_in_flight=1)) as slot:
            peak = max(peak, inside := inside + 1)
            async with turn.model_slot():
                await anyio.lowlevel.checkpoint()
            slot.report_usage(Usage(1, 2))
            inside -= 1
        await turn.model_slot().__aenter__()
        return "ok"

    async with running(body, limits=Limits(max_concurrency=2)) as rt:
        turns = [await session(rt, str(n)).start("Go") for n in range(6)]
        assert [(await turn.result()).usage for turn in turns] == [Usage(1, 2)] * 6
    assert peak == 1


async def test_a_slot_that_two_tasks_enter_is_refused_and_not_leaked():
    async def body(turn):
        slot, refusals = turn.model_slot(), []

        async def use():
            try:
                async with slot:
                    await anyio.wait_all_tasks_blocked()
            except InvalidInputError as error:
                refusals.append(str(error))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(use)
            tasks.start_soon(use)
        return "".join(refusals) or "Both entered."

    async with running(body, limits=Limits(max_concurrency=2)) as rt:
        for _ in range(3):
            assert "model_slot() for each call" in (await session(rt).send("Go")).text


async def test_a_body_with_its_own_client_can_shorten_the_history_and_later_turns_keep_that():
    sizes = []

    async def body(turn):
        while len(turn.messages) > 5:
            sizes.append(len(turn.messages))
            turn.keep("tries", 1)
            error = ModelError("Too long.", kind="context_length")
            assert turn.shorten_history(error)
            assert turn.kept("tries") == []
        return "ok"

    async with running(body, memory=SlidingWindow(100)) as rt:
        for _ in range(8):
            await session(rt).send("word " * 200)
    assert sizes == [7]


async def test_cancelling_keeps_the_text_so_far_and_closes_the_context():
    contexts = []

    async def body(turn):
        contexts.append(turn)
        turn.text("So far")
        await anyio.sleep_forever()

    async with running(body) as rt:
        turn = await session(rt).start("Go")
        await first_piece(turn)
        await turn.cancel()
        with pytest.raises(TurnCancelledError):
            await turn.result()
        assert texts(await session(rt).history()) == ["Go", "So far"]
        with pytest.raises(ClosedError, match="has ended"):
            contexts[0].text("Late")


class Ticket(BaseModel):
    urgent: bool


async def test_typed_output_and_attachments_pass_through():
    pdf = Attachment(b"%PDF-1.4 x", "application/pdf")

    async def body(turn):
        assert turn.output is Ticket
        if refs := turn.turns[-1].messages[0].attachments:
            return Ticket(urgent=await turn.attachment(refs[0]) == pdf.data)
        turn.text(turn.question)
        return None

    async with running(body, output=Ticket) as rt:
        chat = session(rt)
        assert (await chat.send("x", attachments=[pdf])).output == Ticket(urgent=True)
        assert (await chat.send('{"urgent": false}')).output == Ticket(urgent=False)
        with pytest.raises(ModelError, match="does not fit"):
            await chat.send("nonsense")
        assert (await chat.history())[-1].role == "user"


async def test_a_message_that_was_ended_is_not_part_of_the_reply():
    async def body(turn):
        for text in ("", "One moment.", "Done."):
            await turn.end_message()
            turn.text(text)

    async with running(body) as rt:
        assert (await session(rt).send("Go")).text == "Done."
        assert texts(await session(rt).history()) == ["Go", "One moment.", "Done."]


async def test_a_handlers_session_is_summarized():
    systems = []

    async def body(turn):
        systems.append(turn.system)
        return "ok"

    memory = RollingSummary(model=ScriptedModel("The gist."), max_messages=4, keep_messages=2)
    async with running(body, memory=memory) as rt:
        for _ in range(8):
            await session(rt).send("Go")
            await session(rt).summarize()
    assert "The gist." in systems[-1]


async def twice(turn):
    for _ in range(2):
        await turn.step("a", str, 1)


async def two_rounds(turn):
    for _ in range(2):
        await turn.begin_round([call("f")])


async def ask_in_slot(turn):
    async with turn.model_slot():
        await turn.ask(ScriptedModel())


async def exits(turn):
    raise SystemExit


def doing(action):
    async def body(turn):
        action(turn)

    return body


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (twice, "Two steps are named 'a'"),
        (two_rounds, "has no result"),
        (ask_in_slot, "takes its own slot"),
        (exits, "tried to end the process"),
        (lambda turn: turn.step("a", object), "only JSON values"),
        (lambda turn: turn.start_call("x"), "has no call 'x'"),
        (lambda turn: turn.begin_round([]), "needs a list of ToolCall"),
        (lambda turn: turn.wait_for(), "Pass a list"),
        (doing(lambda turn: None), "gave no reply"),
        (doing(lambda turn: turn.text(None)), "is a str"),
        (doing(lambda turn: turn.keep("k", "x" * 2000)), "raise Limits.max_reply_bytes"),
        (doing(lambda turn: turn.report_usage(Usage(None), "m")), "whole numbers"),
    ],
)
async def test_a_mistake_in_a_body_fails_only_its_turn_and_is_named(body, message):
    async with running(echo, limits=Limits(max_reply_bytes=1000)) as rt:
        with pytest.raises(Exception, match=message):
            await session(rt).send("Go", agent=Handler(body))
        assert (await session(rt).send("Hi")).text == "You said: Hi"


async def test_complete_needs_an_agent():
    messages = [{"role": "user", "content": "Hi"}]
    async with running(echo) as rt:
        me = rt.scope("acme", "u1")
        with pytest.raises(InvalidInputError, match="only in a session"):
            await me.complete(messages)
        assert (await me.complete(messages, agent=Agent(ScriptedModel("ok")))).text == "ok"


async def test_beside_format_1_no_note_is_stored():
    async def body(turn):
        turn.keep("k", 1)
        await turn.flush()
        with pytest.raises(ConflictError, match="did not run"):
            await turn.step("a", pytest.fail)
        await turn.begin_round([call("f")])
        await turn.start_call("c1")
        await turn.finish_call("c1", "ran")
        return "ok"

    storage = MemoryStorage()
    async with running(body, Connection(storage, oldest_version=1)) as rt:
        await session(rt).send("Go")
        [turn] = await storage.turns((await storage.session(session(rt).key)).id, 1, 1)
    assert (turn.notes, len(turn.rows)) == ([], 4)


async def test_a_reader_in_another_process_follows_a_reply_across_steps(sqlite, server_of):
    gates = [anyio.Event() for _ in "abc"]

    async def body(turn):
        for piece, gate in zip("abc", gates, strict=True):
            turn.text(piece)
            await gate.wait()
            await turn.step(piece, str)

    options = {"storage": sqlite, "redis": server_of("redis").new_database()}
    async with (
        open_runtime(Handler(body), **options) as one,
        open_runtime(Handler(body), **options) as two,
    ):
        await session(one).start("Go")
        pieces = []
        async for piece in (await session(two).turn(1)).text():
            gates[len(pieces)].set()
            pieces.append(piece)
    assert pieces == ["a", "b", "c"]
