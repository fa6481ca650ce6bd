import re

import anyio
import pytest

from runtime import (
    Agent,
    ConflictError,
    Handler,
    InvalidInputError,
    Limits,
    ModelError,
    NotFoundError,
    Recall,
    RollingSummary,
    SessionBusyError,
    TokenBudget,
    Tool,
    TurnCancelledError,
    open_runtime,
)
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.files import image
from tests.kit import Connection, call, dialogue, first_piece, session, texts

pytestmark = pytest.mark.anyio


def turns_in(*prompts):
    """The turns of `dialogue` whose words are in these prompts or texts."""
    text = " ".join(each if isinstance(each, str) else " ".join(texts(each)) for each in prompts)
    return {int(number) for number in re.findall(r"\b[qa](\d+)\b", text)}


def echo_words(prompt):
    return " ".join(f"q{number}" for number in sorted(turns_in(prompt))) or "Nothing."


async def refund(order: int) -> str:
    return f"Refunded order {order}."


async def find(order: int) -> str:
    return "It is in Leeds."


async def test_no_process_uses_a_word_of_the_replaced_turns(database):
    model, writer = ScriptedModel("Fine."), ScriptedModel(echo_words)
    agent = Agent(model, memory=RollingSummary(model=writer), recall=Recall())
    async with (
        open_runtime(agent, storage=database) as rt,
        open_runtime(agent, storage=database) as other,
    ):
        here, there = session(rt), session(other)
        await here.append(dialogue(58))
        assert 30 in turns_in(await here.summarize())
        await here.send("q59")
        await there.send("q60")
        assert await other.scope("acme", "u1").search("q30")
        model.prompts.clear()
        await here.summarize()

        assert (await here.send("Better.", replace=3)).turn == 61
        writer.prompts.clear()
        assert await there.summary() is None
        await there.send("And?")
        assert texts(model.prompts[-1]) == ["q1", "a1", "q2", "a2", "Better.", "Fine.", "And?"]
        assert turns_in(await there.preview("q30x")) == {1, 2}
        for each in (rt, other):
            hits = await each.scope("acme", "u1").search("q2 q3 q30 a58 q60 Better")
            assert {hit.turn for hit in hits} == {2, 61}
        await here.append(dialogue(30, first=100))
        summary = await there.summarize()
        await here.send("So?")
        assert {1, 2, 100} <= turns_in(summary)
        assert not turns_in(*model.prompts, *writer.prompts, summary) & set(range(3, 61))

        assert [(m.turn, m.replaces) for m in await there.history(2, 62)][::2] == [
            (2, None),
            (61, 3),
        ]
        everything = await there.history(before=62, replaced=True)
        assert [m.replaced_by for m in everything[::2]] == [None] * 2 + [61] * 58 + [None]
        assert (await rt.scope("acme", "u1").sessions(1))[0].turns == 93
        assert await here.delete()


async def test_a_summary_that_is_being_written_is_discarded(storage):
    began, go_on = anyio.Event(), anyio.Event()

    async def slowly(prompt):
        began.set()
        await go_on.wait()
        return echo_words(prompt)

    writer = ScriptedModel(slowly)
    agent = Agent(ScriptedModel("Fine."), memory=RollingSummary(model=writer, piece_chars=500))
    async with open_runtime(agent, storage=storage) as rt:
        chat = session(rt)
        await chat.append(dialogue(60))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat.summarize)
            await began.wait()
            await chat.send("Better.", replace=3)
            go_on.set()
        assert await chat.summary() is None
        assert len(writer.prompts) == 1


async def test_a_summary_of_earlier_turns_is_kept_and_the_window_is_full_again():
    model, writer = ScriptedModel("Fine."), ScriptedModel(echo_words)
    async with open_runtime(
        Agent(model, memory=RollingSummary(model=writer)), storage="memory://"
    ) as rt:
        chat = session(rt)
        await chat.append(dialogue(60))
        await chat.send("q61")
        summary = await chat.summarize()
        await chat.send("Better.", replace=max(turns_in(summary)) + 1)
        assert await chat.summary() == summary
        assert summary in model.prompts[-1].messages[0].text
        assert len(model.prompts[-1].messages) == 22


async def test_regenerating_a_refund_tells_the_model_of_it_from_then_on(database):
    script = [[call("refund", order=42), call("find", "c2", order=42)], "Done.", *["Fine."] * 4]
    model = ScriptedModel(script)
    agent = Agent(model, tools=[refund, Tool(find, repeatable=True)])
    async with open_runtime(agent, storage=database) as rt:
        await session(rt).send("Refund it.")
        await session(rt).regenerate()
        await session(rt).regenerate()
        await session(rt).append(dialogue(100))
    async with open_runtime(agent, storage=database) as rt:
        preview = await session(rt).preview("And?")
        await session(rt).send("And?")
        await (await session(rt).fork("copy")).send("And?")
    assert texts(model.prompts[2])[1:] == texts(model.prompts[3])[1:] == ["Refund it."]
    for prompt in (preview, *model.prompts[2:]):
        note = prompt.messages[0].text
        assert note.count('> refund({"order": 42}) gave: Refunded order 42.') == 1
        assert "Leeds" not in note
        assert "Done." not in note


async def test_a_tool_that_is_cut_short_in_another_process_is_noted_as_unknown():
    started = anyio.Event()

    async def charge() -> str:
        started.set()
        await anyio.sleep_forever()

    model, storage = ScriptedModel([call("charge"), "Fine."]), MemoryStorage()
    agent = Agent(model, tools=[charge])
    async with (
        open_runtime(agent, storage=Connection(storage)) as rt,
        open_runtime(agent, storage=Connection(storage)) as other,
    ):
        covered = [await session(other).start(text) for text in ("Charge.", "Queued.")]
        await started.wait()
        await session(rt).send("Better.", replace=1, on_busy="reject")
        for turn in covered:
            with pytest.raises(TurnCancelledError):
                await turn.result()
    note, question = texts(model.prompts[1])
    assert (question, note.endswith(f"charge({{}}) gave: {UNKNOWN_OUTCOME}")) == ("Better.", True)


async def test_a_waiting_turn_and_those_behind_it_end_and_can_no_longer_be_approved(storage):
    model = ScriptedModel([call("refund", order=42), "Fine."])
    agent = Agent(model, tools=[Tool(refund, approval=True)])
    async with open_runtime(agent, storage=storage) as rt:
        chat = session(rt)
        waiting = await chat.start("Refund it.")
        [pending] = await waiting.pending()
        await chat.start("Behind it.")
        await chat.send("Never mind.", replace=1)
        with pytest.raises(ConflictError):
            await waiting.approve(pending.id)
        assert [each async for each in rt.waiting_turns("acme")] == []
        ended = {m.turn: m.status for m in await chat.history(replaced=True)}
    assert ended == {1: "cancelled", 2: "cancelled", 3: "completed"}
    assert texts(model.prompts[1]) == ["Never mind."]


async def test_an_open_turn_before_the_replaced_ones_goes_on():
    go_on = anyio.Event()
    model = ScriptedModel([["One", go_on, "."], "Two."])
    async with open_runtime(
        Agent(model), limits=Limits(max_pending_per_session=2), storage="memory://"
    ) as rt:
        chat = session(rt)
        await first_piece(await chat.start("First."))
        await chat.start("Typo.")
        with pytest.raises(SessionBusyError):
            await chat.send("Refused.", replace=2, on_busy="reject")
        assert texts(await chat.history()) == ["First.", "Typo."]
        turn = await chat.start("Second.", replace=2)
        go_on.set()
        await turn.result()
    assert texts(model.prompts[1]) == ["First.", "One.", "Second."]


async def test_a_request_is_done_once_even_if_its_turn_has_been_replaced(storage):
    model = ScriptedModel(["One.", "Two.", "Three.", "Four."])
    async with open_runtime(Agent(model), storage=storage) as rt:
        chat = session(rt)

        async def all_three():
            return [
                await chat.send("First.", request_id="a"),
                await chat.send("Better.", replace=1, request_id="b"),
                await chat.regenerate(request_id="c"),
            ]

        replies = await all_three()
        await chat.send("Later.")
        assert await all_three() == replies
        with pytest.raises(ConflictError, match="did not replace that turn"):
            await chat.send("Better.", replace=4, request_id="b")
        assert texts(await chat.history()) == ["Better.", "Three.", "Later.", "Four."]


async def test_a_replacing_turn_that_failed_is_tried_again_under_its_own_number():
    model = ScriptedModel(["One.", ModelError("No.", kind="auth"), "Two."])
    async with open_runtime(Agent(model), storage="memory://") as rt:
        chat = session(rt)
        await chat.send("First.")
        with pytest.raises(ModelError):
            await chat.regenerate(request_id="a")
        assert (await chat.regenerate(request_id="a")).turn == 2
        assert texts(await chat.history()) == ["First.", "Two."]


async def test_regenerate_keeps_the_attachments_and_metadata_of_the_last_question(storage):
    model = ScriptedModel("Noise.")
    async with open_runtime(Agent(model), storage=storage) as rt:
        chat = session(rt)
        await chat.send("", attachments=[image()], metadata={"via": "app"})
        await chat.append([{"role": "assistant", "content": "A reminder."}])
        await chat.regenerate()
        question, _ = await chat.history()
    assert (question.turn, question.replaces, question.metadata) == (3, 1, {"via": "app"})
    assert model.prompts[1] == model.prompts[0]
    assert model.prompts[1].attachments


async def test_a_bad_replacement_is_refused_and_stores_nothing(monkeypatch):
    monkeypatch.setattr("runtime.storage.writes.MAX_SPANS", 1)
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        chat = session(rt)
        for attempt in (chat.regenerate, lambda: chat.send("x", replace=1)):
            with pytest.raises(NotFoundError):
                await attempt()
        assert not await chat.delete()
        await chat.append([{"role": "assistant", "content": "Hello."}, *dialogue(1)])
        await chat.send("Better.", replace=2)
        await chat.append(dialogue(1))
        before = await chat.history(replaced=True)
        for error, match, attempt in (
            (NotFoundError, "no turn 5", lambda: chat.send("x", replace=5)),
            (NotFoundError, "no turn", lambda: chat.regenerate(2**70)),
            (ConflictError, "Turn 3 is in its place", lambda: chat.regenerate(2)),
            (ConflictError, "Go on in a fork", chat.regenerate),
            (InvalidInputError, "no question", lambda: chat.regenerate(1)),
            (InvalidInputError, "replace must", lambda: chat.send("x", replace=True)),
            (InvalidInputError, "replace must", lambda: chat.send("x", replace=0)),
            (InvalidInputError, "as it is", lambda: chat.regenerate(attachments=[image()])),
        ):
            with pytest.raises(error, match=match):
                await attempt()
        assert await chat.history(replaced=True) == before


async def test_nothing_is_replaced_beside_a_process_of_format_1():
    storage = Connection(MemoryStorage(), oldest_version=1)
    async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
        await session(rt).send("First.")
        with pytest.raises(ConflictError, match="earlier release"):
            await session(rt).regenerate()
        assert len(await (await session(rt).fork("copy")).history()) == 2


async def test_the_turns_that_a_prompt_reads_do_not_grow_with_those_replaced():
    class Counting(MemoryStorage):
        read = 0

        async def turns(self, *arguments):
            found = await super().turns(*arguments)
            self.read += len(found)
            return found

    storage = Counting()
    async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
        chat = session(rt)
        await chat.append(dialogue(2000))
        await chat.send("Better.", replace=3)
        for _ in range(30):
            storage.read = 0
            await chat.regenerate()
            assert len(await chat.history()) == 6
            assert storage.read < 10


async def test_the_note_of_many_tools_leaves_room_in_a_small_budget():
    model = ScriptedModel([[call("refund", f"c{n}", order=n) for n in range(50)], "Done.", "Fine."])
    async with open_runtime(
        Agent(model, tools=[refund], max_parallel_tools=1), storage="memory://"
    ) as rt:
        await session(rt).send("Refund them all.")
        await session(rt).regenerate(agent=Agent(model, budget=TokenBudget(700, reply_tokens=100)))
    note = model.prompts[-1].messages[0].text
    assert "Refunded order 49." in note
    assert re.search(r"\[4\d earlier calls are not listed", note)


async def test_a_handler_s_state_is_hidden_by_a_replacement_and_copied_by_a_fork():
    systems = []

    async def body(turn):
        systems.append(turn.system)
        await turn.step("charge", lambda: f"paid for {turn.question}")
        await turn.step("look", lambda: "seen", repeatable=True)
        turn.keep("last", turn.question)
        return f"After {await turn.find_kept('last')}"

    async with open_runtime(Handler(body), storage="memory://") as rt:
        chat = session(rt)
        await chat.send("a")
        await chat.send("b")
        assert (await chat.send("c", replace=2)).text == "After ['a']"
        assert (await (await chat.fork("copy")).send("d")).text == "After ['c']"
    assert systems[2] == systems[3]
    assert systems[2].splitlines()[1:] == ['> charge() gave: "paid for b"']
