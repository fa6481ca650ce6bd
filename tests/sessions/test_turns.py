import asyncio
import contextvars

import anyio
import pytest

from runtime import (
    Agent,
    EndEvent,
    InvalidInputError,
    ModelError,
    NotFoundError,
    OpenAIChat,
    ReasoningEvent,
    SlidingWindow,
    TextEvent,
    TurnCancelledError,
    open_runtime,
)
from runtime.testing import Cut, ScriptedModel, ScriptedServer, Thought
from tests.kit import FlakyStorage, first_piece, session, statuses, texts

pytestmark = pytest.mark.anyio


async def test_a_turn_sees_the_turns_before_it(storage):
    model = ScriptedModel(["Hello Ann", "Ann"])
    async with open_runtime(Agent(model, system="Be brief."), storage=storage) as rt:
        await session(rt).send("I am Ann", metadata={"device": "phone"})
        reply = await session(rt).send("Who am I?")
        history = await session(rt).history()
    assert (reply.text, reply.finish_reason, reply.turn) == ("Ann", "stop", 2)
    assert reply.usage.output_tokens == 1
    assert texts(model.prompts[1]) == ["Be brief.", "I am Ann", "Hello Ann", "Who am I?"]
    assert [(each.role, each.turn, each.status) for each in history[:2]] == [
        ("user", 1, "completed"),
        ("assistant", 1, "completed"),
    ]
    assert [each.metadata for each in history] == [{"device": "phone"}, {}, {}, {}]
    assert len({each.id for each in history}) == 4
    assert history[0].created_at.utcoffset() is not None


async def test_twenty_sends_at_once_run_in_order_and_each_sees_the_last_reply(storage):
    model = ScriptedModel()
    async with open_runtime(Agent(model, memory=SlidingWindow(10)), storage=storage) as rt:
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(session(rt).send, f"q{number}")
        history = await session(rt).history()
    assert [each.turn for each in history] == [n for n in range(1, 21) for _ in "qa"]
    assert sorted(texts(history[::2])) == sorted(f"q{number}" for number in range(20))
    assert texts(history[1::2]) == [f"You said: {text}" for text in texts(history[::2])]
    for index, prompt in enumerate(model.prompts):
        assert texts(prompt) == texts(history[: 2 * index + 1])[-9:]
    assert model.peak == 1


async def test_a_reply_is_not_complete_until_it_is_committed():
    storage, go = FlakyStorage(), anyio.Event()
    async with open_runtime(Agent(ScriptedModel([["a", go]])), storage=storage) as rt:
        turn = await session(rt).start("q")
        storage.hold = anyio.Event()
        go.set()
        await storage.holding.wait()
        assert turn.status == "running"
        assert texts(await session(rt).history()) == ["q"]
        storage.hold.set()
        assert (await turn.result()).text == "a"


async def test_leaving_a_stream_cancels_the_turn_and_keeps_its_text(storage):
    model = ScriptedModel([["Once", anyio.Event()], "ok"])
    async with open_runtime(Agent(model), storage=storage) as rt:
        async with session(rt).stream("story") as turn:
            assert await first_piece(turn) == "Once"
        assert await statuses(session(rt)) == ["cancelled"]
        with pytest.raises(TurnCancelledError):
            await turn.result()
        await session(rt).send("next")
    assert texts(model.prompts[1]) == ["story", "Once", "next"]


async def test_cancelling_send_cancels_the_turn(storage):
    model = ScriptedModel([[anyio.Event()], "ok"])
    async with open_runtime(Agent(model), storage=storage) as rt:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session(rt).send, "one")
            await model.wait_for_calls(1)
            tasks.cancel_scope.cancel()
        assert await statuses(session(rt)) == ["cancelled"]
        await session(rt).send("two")
    assert texts(model.prompts[1]) == ["one\n\ntwo"]


async def test_a_send_cancelled_while_its_question_is_committed_leaves_no_open_turn():
    storage, model = FlakyStorage(), ScriptedModel()
    async with open_runtime(Agent(model), storage=storage) as rt:
        storage.hold = anyio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session(rt).send, "q")
            await storage.holding.wait()
            tasks.cancel_scope.cancel()
            storage.hold.set()
        assert await statuses(session(rt)) == ["cancelled"]
    assert not model.prompts


async def test_a_turn_cancelled_before_it_is_accepted_never_calls_the_agent_factory():
    storage, asked = FlakyStorage(), []

    def agent_for(key):
        asked.append(key)
        return Agent(ScriptedModel())

    async def cancel_then_commit(caller):
        await storage.holding.wait()
        caller.cancel()
        await anyio.wait_all_tasks_blocked()
        storage.hold.set()

    async with open_runtime(agent_for, storage=storage) as rt:
        storage.hold = anyio.Event()
        async with anyio.create_task_group() as tasks:
            with anyio.CancelScope() as caller:
                tasks.start_soon(cancel_then_commit, caller)
                await session(rt).send("q")
        assert await statuses(session(rt)) == ["cancelled"]
    assert not asked


async def test_a_queued_turn_can_be_cancelled_without_disturbing_its_neighbours(storage):
    go = anyio.Event()
    model = ScriptedModel([[go, "a1"], "a3"])
    async with open_runtime(Agent(model), storage=storage) as rt:
        first, second, third = [await session(rt).start(f"q{n}") for n in (1, 2, 3)]
        assert (first.status, second.status) == ("running", "queued")
        await second.cancel()
        go.set()
        await third.result()
        assert await statuses(session(rt)) == ["completed", "cancelled", "completed"]
    assert texts(model.prompts[1]) == ["q1", "a1", "q2\n\nq3"]


async def test_a_started_turn_outlives_its_caller_and_can_be_attached_to(storage):
    go = anyio.Event()
    async with open_runtime(Agent(ScriptedModel([["a", go, "b"]])), storage=storage) as rt:
        with anyio.CancelScope() as scope:
            number = (await session(rt).start("q")).number
            scope.cancel()
        live = await session(rt).turn(number)
        go.set()
        assert [piece async for piece in live.text()] == ["a", "b"]
        ended = await session(rt).turn(number)
        assert [piece async for piece in ended.text()] == ["ab"]
        assert await ended.result() == await live.result()
        await ended.cancel()
        assert ended.status == "completed"
        for stranger in (session(rt, user="u2").turn(number), session(rt).turn(2)):
            with pytest.raises(NotFoundError):
                await stranger


async def test_a_reader_resumes_from_any_event_with_no_gap_or_repeat(storage):
    model = ScriptedModel([[Thought("hm"), "a", Thought("m?"), "bc", "d"]])

    def joined(events, kind):
        return "".join(event.text for event in events if isinstance(event, kind))

    async with open_runtime(Agent(model), storage=storage) as rt:
        live = await session(rt).start("q")
        events = [event async for event in live]
        for turn in (live, await session(rt).turn(1)):
            for count, event in enumerate(events, 1):
                seen = events[:count]
                while rest := [each async for each in turn.events(str(event.position))]:
                    seen.append(event := rest[0])
                assert (joined(seen, TextEvent), joined(seen, ReasoningEvent)) == ("abcd", "hmm?")
                assert [each.status for each in seen if isinstance(each, EndEvent)] == ["completed"]
        for position in ("nonsense", "2.1.1.1.0"):
            with pytest.raises(InvalidInputError):
                live.events(position)


@pytest.mark.parametrize("step", [["half", Cut()], "", "  "])
async def test_a_cut_or_empty_reply_stays_in_the_transcript_and_out_of_prompts(storage, step):
    async with ScriptedServer(["a1", step, "a3"]) as server:
        model = OpenAIChat("m", base_url=server.base_url, max_retries=0)
        async with open_runtime(Agent(model), storage=storage) as rt:
            await session(rt).send("q1")
            with pytest.raises(ModelError, match=r"\w") as failure:
                await session(rt).send("q2")
            await session(rt).send("q3")
            failed = [each for each in await session(rt).history() if each.status == "failed"]
            with pytest.raises(ModelError) as stored:
                await (await session(rt).turn(2)).result()
    assert failure.value.kind == stored.value.kind == "incomplete"
    assert (failed[0].text, failed[0].error) == ("q2", str(failure.value))
    assert ("half" in texts(failed)) == isinstance(step, list)
    assert texts(server.prompts[-1]) == ["q1", "a1", "q3"]


async def test_a_refusal_withholds_the_cancelled_turn_that_may_have_caused_it(storage):
    refusal = ModelError("no", kind="content_filter")
    model = ScriptedModel(["a1", ["so", anyio.Event()], refusal, "a4"])
    async with open_runtime(Agent(model), storage=storage) as rt:
        await session(rt).send("q1")
        async with session(rt).stream("poison") as turn:
            await first_piece(turn)
        with pytest.raises(ModelError):
            await session(rt).send("q3")
        await session(rt).send("q4")
    assert texts(model.prompts[-1]) == ["q1", "a1", "q4"]


async def test_options_apply_to_one_turn_only(storage):
    usual, special = ScriptedModel("a"), ScriptedModel("b")
    async with open_runtime(Agent(usual, system="S"), storage=storage) as rt:
        await session(rt).send("q1", agent=Agent(special, system="T"), instructions="In French.")
        await session(rt).send("q2")
    assert texts(special.prompts[0]) == ["T\n\nIn French.", "q1"]
    assert texts(usual.prompts[0]) == ["S", "q1", "b", "q2"]


async def test_the_factory_is_asked_at_each_turn_and_its_secrets_are_not_stored(storage):
    model, revoked = ScriptedModel(), []

    async def factory(key):
        if revoked:
            raise PermissionError("sk-secret was revoked")
        return Agent(model, system=f"For {key.user}")

    async with open_runtime(factory, storage=storage) as rt:
        await session(rt).send("q1")
        revoked.append(True)
        with pytest.raises(PermissionError):
            await session(rt).send("q2")
        last = (await session(rt).history())[-1]
    assert [texts(prompt) for prompt in model.prompts] == [["For u1", "q1"]]
    assert (last.status, last.error) == ("failed", "The turn failed with PermissionError.")


async def test_a_turn_does_not_run_in_its_callers_context():
    request = contextvars.ContextVar("request", default="none")
    model = ScriptedModel(lambda prompt: request.get())
    async with open_runtime(Agent(model), storage="memory://") as rt:
        token = request.set("private")
        assert (await session(rt).send("q")).text == "none"
        request.reset(token)


async def test_deleting_a_session_cancels_its_turns_and_frees_its_name(storage):
    model = ScriptedModel(["a1", ["old", anyio.Event()], "new"])
    async with open_runtime(Agent(model), storage=storage) as rt:
        chat = session(rt)
        await chat.send("q1")
        running, queued = await chat.start("q2"), await chat.start("q3")
        await first_piece(running)
        assert await chat.delete()
        assert (await chat.send("again")).turn == 1
        for turn in (running, queued):
            with pytest.raises(TurnCancelledError, match="deleted"):
                await turn.result()
        assert texts(await chat.history()) == ["again", "new"]
        assert not await session(rt, "other").delete()
    assert texts(model.prompts[-1]) == ["again"]


async def test_history_is_paged_by_turn_and_sessions_are_listed_by_activity(storage):
    async with open_runtime(Agent(ScriptedModel("a")), storage=storage) as rt:
        me = rt.scope("acme", "u1")
        assert await me.session("A").history() == []
        with pytest.raises(NotFoundError):
            await me.session("A").rename("Orders")
        await me.session("b").send("q")
        for number in range(1, 6):
            await me.session("A").send(f"q{number}")
        await me.session("a").rename("Orders")
        assert texts(await me.session("a").history(limit=2, before=5)) == ["q3", "a", "q4", "a"]
        assert texts(await me.session("a").history(limit=1)) == ["q5", "a"]
        assert await me.session("a").history(before=1) == await me.session("a").history(0) == []
        listed = [(each.conversation, each.title, each.turns) for each in await me.sessions()]
        assert listed == [("a", "Orders", 5), ("b", None, 1)]
        assert [each.conversation for each in await me.sessions(limit=1, offset=1)] == ["b"]


async def test_text_keeps_nul_and_loses_only_lone_surrogates(storage):
    async with open_runtime(Agent(ScriptedModel("a")), storage=storage) as rt:
        await session(rt).send("a\0b \ud83d 订单 😀")
        assert (await session(rt).history())[0].text == "a\0b \ufffd 订单 😀"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (" \n", {}),
        (b"bytes", {}),
        ("q", {"metadata": {"when": object()}}),
        ("q", {"metadata": ["x"]}),
        ("q", {"agent": "gpt"}),
        ("q", {"instructions": 3}),
    ],
)
async def test_bad_input_is_refused_and_stores_nothing(text, options):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        with pytest.raises(InvalidInputError):
            await session(rt).send(text, **options)
        assert await rt.scope("acme", "u1").sessions() == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancellation_of_a_caller_or_in_a_factory_harms_nothing_else(anyio_backend):
    model = ScriptedModel([[anyio.Event()], "ok"])

    async def factory(key):
        if key.conversation == "stray":
            future = asyncio.Future()
            future.cancel()
            await future
        return Agent(model)

    async with open_runtime(factory, storage="memory://") as rt:
        task = asyncio.create_task(session(rt).send("q1"))
        await model.wait_for_calls(1)
        while task.cancel():
            await anyio.lowlevel.checkpoint()
        with pytest.raises(RuntimeError, match="cancelled"):
            await session(rt, "stray").send("q")
        await session(rt).send("q2")
        assert await statuses(session(rt)) == ["cancelled", "completed"]
