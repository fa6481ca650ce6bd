"""Turns that outlive their process, on a virtual clock."""

from collections import Counter

import anyio
import pytest

from runtime import (
    Agent,
    ClosedError,
    EndEvent,
    InvalidInputError,
    Limits,
    ModelError,
    RestartEvent,
    Resume,
    Role,
    TextEvent,
    Tool,
    ToolContext,
    TurnCancelledError,
    open_runtime,
)
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.writes import AddStep, End
from runtime.testing import ScriptedModel
from tests.kit import (
    Connection,
    FlakyStorage,
    call,
    crashing,
    first_piece,
    once,
    session,
    statuses,
    texts,
)

pytestmark = pytest.mark.trio

FOREVER = 10**6


def agent_of(script=None, **options):
    return Agent(script if isinstance(script, ScriptedModel) else ScriptedModel(script), **options)


def resuming(agent, storage, resume=True, **limits):
    return open_runtime(agent, storage=storage, resume=resume, limits=Limits(**limits))


async def result(rt, number=1, **where):
    with anyio.fail_after(120):
        return await (await session(rt, **where).turn(number)).result()


async def print_it() -> str:
    return "printed"


class Refunds:
    """A tool whose first run takes `seconds`."""

    def __init__(self, seconds=FOREVER):
        self.runs, self.entered, self._seconds = [], anyio.Event(), seconds

    async def refund(self, ctx: ToolContext) -> str:
        self.runs.append(ctx.call_id)
        self.entered.set()
        await anyio.sleep(self._seconds if len(self.runs) == 1 else 0)
        return "refunded"


async def test_after_a_crash_in_a_tool_all_turns_complete_in_order_and_it_ran_once(autojump_clock):
    storage, shop, model = MemoryStorage(), Refunds(), ScriptedModel()
    async with crashing(
        agent_of([call("refund")], tools=[shop.refund]), storage, resume=True
    ) as rt:
        for text in ("cancel", "42", "thanks"):
            await session(rt).start(text, instructions=f"About {text}.")
        await shop.entered.wait()
    async with resuming(agent_of(model, tools=[shop.refund]), storage) as rt:
        await anyio.sleep(15)
        assert await statuses(session(rt)) == ["completed"] * 3
        assert rt.statistics().registry.adopted == 3
    assert shop.runs == ["c1"]
    assert texts(model.prompts[0]) == ["About cancel.", "cancel", "", UNKNOWN_OUTCOME]
    assert [texts(prompt)[-1] for prompt in model.prompts[1:]] == ["42", "thanks"]


@pytest.mark.parametrize("others", [0, 70])
async def test_a_process_full_of_turns_behind_a_suspended_one_still_adopts_it(
    autojump_clock, others
):
    storage = MemoryStorage()
    async with crashing(agent_of(ScriptedModel(delay=FOREVER)), storage, resume=True) as rt:
        # The session comes last, so that a sweep's first page of the tenant's turns can lack it.
        for name in [*(f"a{number}" for number in range(others)), "z"]:
            await session(rt, name).start("first")
    async with resuming(agent_of(), storage, max_pending=1) as rt:
        with anyio.fail_after(15):
            assert (await session(rt, "z").send("second")).turn == 2


async def test_a_turn_that_fails_just_as_the_grace_ends_is_handed_over(autojump_clock):
    class FailsWhenStopped(ScriptedModel):
        async def run(self, call, connections, sink):
            sink.text("Well")
            try:
                await anyio.sleep_forever()
            finally:
                raise ModelError("The stream was cut.", kind="incomplete")

    storage = MemoryStorage()
    async with resuming(agent_of(FailsWhenStopped()), storage, shutdown_grace=1) as rt:
        await first_piece(await session(rt).start("hello"))
    async with resuming(agent_of(), storage) as rt:
        assert (await result(rt)).text == "You said: hello"


async def test_a_repeatable_call_runs_again_and_one_that_never_started_runs_for_the_first_time(
    autojump_clock,
):
    storage, shop = MemoryStorage(), Refunds()
    options = {"tools": [Tool(shop.refund, repeatable=True)], "max_parallel_tools": 1}
    first = agent_of([[call("refund", "a"), call("refund", "b")]], **options)
    async with crashing(first, storage, resume=True) as rt:
        await session(rt).start("q")
        await shop.entered.wait()
    async with resuming(agent_of("Done", **options), storage) as rt:
        assert (await result(rt)).text == "Done"
    assert shop.runs == ["a", "a", "b"]


async def test_a_callers_retry_of_an_ended_turn_starts_no_call_from_before(autojump_clock):
    storage, shop = MemoryStorage(), Refunds()
    options = {"tools": [shop.refund, Tool(print_it, approval=True)], "max_parallel_tools": 1}
    first = agent_of([[call("refund", "a"), call("refund", "b")]], **options)
    async with resuming(first, storage, False, shutdown_grace=0) as rt:
        await session(rt).start("q", request_id="r")
        await shop.entered.wait()
    async with resuming(agent_of("Done", **options), storage) as rt:
        await session(rt).send("q", request_id="r")
    assert shop.runs == ["a"]


async def test_tool_rounds_are_counted_across_attempts(autojump_clock):
    storage, options = MemoryStorage(), {"tools": [print_it], "max_tool_rounds": 3}
    model = ScriptedModel([call("print_it"), call("print_it"), FOREVER])
    async with crashing(agent_of(model, **options), storage, resume=True) as rt:
        await session(rt).start("q")
        await model.wait_for_calls(3)
    model = ScriptedModel(lambda prompt: call("print_it"))
    async with resuming(agent_of(model, **options), storage) as rt:
        with pytest.raises(ModelError, match="after 3 rounds"):
            await result(rt)
    assert len(model.prompts) == 2


async def test_a_shutdown_hands_over_a_queued_turn_at_once_and_a_running_one_after_its_step(
    autojump_clock,
):
    storage, shop = MemoryStorage(), Refunds(seconds=5)
    first = agent_of([call("refund")], tools=[shop.refund])
    async with resuming(agent_of("Done", tools=[shop.refund]), storage) as new:
        async with resuming(first, storage) as old:
            turns = [await session(old).start(text) for text in ("q1", "q2")]
            await shop.entered.wait()
        assert anyio.current_time() == 5
        assert old.statistics().registry.handed_over == 2
        with pytest.raises(ClosedError, match="still open"):
            await turns[0].result()
        await anyio.sleep(1)
        assert texts(await session(new).history()) == ["q1", "", "refunded", "Done", "q2", "Done"]
    assert shop.runs == ["c1"]


async def test_a_shutdown_does_not_wait_for_turns_that_have_no_slot_yet(autojump_clock):
    storage, model = MemoryStorage(), ScriptedModel("Old", delay=3)
    async with resuming(agent_of(model), storage, max_concurrency=1) as old:
        for name in "abc":
            await session(old, name).start("q")
        await anyio.sleep(1)
    assert anyio.current_time() == 3
    async with resuming(agent_of("New"), storage) as new:
        assert sorted([(await result(new, name=n)).text for n in "abc"]) == ["New", "New", "Old"]


async def test_hand_overs_and_time_in_the_queue_use_up_no_attempts(autojump_clock):
    storage, resume = MemoryStorage(), Resume(max_attempts=1)
    for number in range(4):
        model = ScriptedModel([FOREVER])
        async with resuming(agent_of(model), storage, resume, shutdown_grace=1) as rt:
            if not number:
                await session(rt).start("q1")
            await model.wait_for_calls(1)
    async with resuming(agent_of([[2, "a1"], "a2"]), storage, resume) as rt:
        await anyio.sleep(1)
        # This turn is made `running` when the first ends, though its process is dead by then.
        async with crashing(agent_of(), storage, resume=resume) as doomed:
            await session(doomed).start("q2")
        assert [(await result(rt, number)).text for number in (1, 2)] == ["a1", "a2"]


@pytest.mark.parametrize("leave", ["send", "stream"])
async def test_a_caller_that_leaves_once_closing_has_begun_does_not_cancel(leave, autojump_clock):
    storage, model = MemoryStorage(), ScriptedModel([["half", FOREVER]])

    async def attend(chat):
        if leave == "send":
            await chat.send("q")
        async with chat.stream("q") as turn:
            await turn.result()

    async with resuming(agent_of(model), storage) as rt, anyio.create_task_group() as tasks:
        tasks.start_soon(attend, session(rt))
        await model.wait_for_calls(1)
        rt.begin_shutdown()
        tasks.cancel_scope.cancel()
    async with resuming(agent_of("Whole"), storage) as rt:
        assert (await result(rt)).text == "Whole"


@pytest.mark.parametrize(
    ("again", "pieces"),
    [
        (["It is", " shi", "pped"], ["It ", "is s", "hi", "pped"]),
        (["It was", " lost"], ["It ", "is s", "\n\nIt was", " lost"]),
        (["It is"], ["It ", "is s", "\n\nIt is"]),
    ],
)
async def test_readers_follow_a_turn_into_its_next_attempt(again, pieces, autojump_clock):
    storage = FlakyStorage()
    storage.fail = once(End)
    async with resuming(agent_of([["It ", "is s"], [1, *again]]), storage) as rt:
        turn = await session(rt).start("q")
        events, read = turn.events(), []
        assert [(await anext(events)).text for _ in range(2)] == ["It ", "is s"]
        reader = turn.text()
        read += [await anext(reader), await anext(reader)]
        read += [piece async for piece in reader]
        restart, *rest, end = [event async for event in events]
        assert "".join(read) == "".join(pieces)
        assert (type(restart), restart.position.attempt) == (RestartEvent, 2)
        assert "".join(event.text for event in rest) == end.reply.text == "".join(again)

        late = await session(rt).turn(1)
        kinds = [type(event) async for event in late.events(after="1.1.1.7.0")]
        assert kinds == [RestartEvent, TextEvent, EndEvent]


async def test_a_paused_process_follows_the_turn_that_it_lost(autojump_clock):
    storage = MemoryStorage()
    connection = Connection(storage)
    async with (
        resuming(agent_of([[20, "Late"]]), connection) as paused,
        resuming(agent_of("Adopted"), storage),
    ):
        turn = await session(paused).start("q")
        connection.is_cut = True
        await anyio.sleep(19)
        connection.is_cut = False
        assert (await turn.result()).text == "Adopted"


@pytest.mark.parametrize("fault", ["fail", "lose_answer"])
async def test_a_failed_commit_does_not_fail_the_turn_or_repeat_its_tool(fault, autojump_clock):
    storage, shop = FlakyStorage(), Refunds(seconds=0)

    def script(prompt):
        return "Done" if prompt.messages[-1].role is Role.TOOL else call("refund")

    setattr(storage, fault, once(AddStep))
    async with resuming(agent_of(script, tools=[shop.refund]), storage) as rt:
        assert (await session(rt).send("q")).text == "Done"
    assert shop.runs == ["c1"]


async def test_a_turn_that_kills_its_process_is_given_up_and_its_neighbours_are_not(autojump_clock):
    storage, seen = MemoryStorage(), Counter()

    async def live(start=False):
        died = anyio.Event()

        async def script(prompt):
            seen[text := prompt.messages[-1].text] += 1
            await anyio.sleep(1 if text == "poison" else 2)
            if text == "poison":
                died.set()
                await anyio.sleep_forever()
            return "ok"

        async with crashing(agent_of(script), storage, resume=True) as rt:
            for name in ("a", "poison", "z") if start else ():
                await session(rt, name).start(name)
            with anyio.move_on_after(60):
                await died.wait()
            return rt.statistics().registry.given_up

    assert [await live(start=not number) for number in range(4)] == [0, 0, 0, 1]
    assert seen["poison"] == 3
    async with resuming(agent_of(), storage) as rt:
        assert [(await result(rt, name=name)).text for name in "az"] == ["ok", "ok"]
        with pytest.raises(ClosedError, match="given up, after 3 attempts"):
            await result(rt, name="poison")
        assert (await session(rt, "poison").send("next")).turn == 2


async def test_only_a_runtime_of_the_same_name_adopts_but_any_suspends(autojump_clock):
    storage = MemoryStorage()
    async with crashing(agent_of([FOREVER]), storage, resume=Resume("shop")) as rt:
        await session(rt).start("q")
    for other in (False, Resume("blog")):
        async with resuming(agent_of(), storage, other) as rt:
            await anyio.sleep(30)
            assert await statuses(session(rt)) == ["queued"]
    async with resuming(agent_of("Shop"), storage, Resume("shop")) as rt:
        with anyio.fail_after(1):
            assert (await result(rt)).text == "Shop"


@pytest.mark.parametrize("option", ["context", "agent"])
async def test_a_turn_that_cannot_be_rebuilt_is_interrupted(option, autojump_clock):
    storage, agent = MemoryStorage(), agent_of([FOREVER])
    async with crashing(agent, storage, resume=True) as rt:
        await session(rt).start("q", **{option: agent})
    async with resuming(agent_of(), storage) as rt:
        with pytest.raises(ClosedError, match="interrupted"):
            await result(rt)


async def test_the_adopter_rebuilds_the_context_and_delivers_the_reply_before_it_closes(
    autojump_clock,
):
    storage, delivered = MemoryStorage(), []

    async def whose(ctx: ToolContext) -> str:
        return ctx.context

    async def rebuild(key, metadata):
        return f"{key.user} on {metadata['device']}"

    async def deliver(key, turn):
        reply = await turn.result()
        await anyio.sleep(5)
        delivered.append((key.conversation, reply.text))

    resume = Resume(context=rebuild, on_resume=deliver)
    async with crashing(agent_of([FOREVER]), storage, resume=resume) as rt:
        await session(rt).start("q", context=object(), metadata={"device": "phone"})
    model = ScriptedModel([call("whose"), "Done"])
    async with resuming(agent_of(model, tools=[whose]), storage, resume) as rt:
        await result(rt)
    assert (texts(model.prompts[1])[-1], delivered) == ("u1 on phone", [("chat", "Done")])


async def test_a_cancelled_turn_is_not_resumed(autojump_clock):
    storage = MemoryStorage()
    async with crashing(agent_of(lambda prompt: FOREVER), storage, resume=True) as rt:
        await session(rt, "dead").start("q")
    async with resuming(agent_of([FOREVER]), storage, shutdown_grace=0) as rt:
        await session(rt, "suspended").start("q")
    async with resuming(agent_of(), storage, False) as rt:
        for name in ("dead", "suspended"):
            await (await session(rt, name).turn(1)).cancel()
            with pytest.raises(TurnCancelledError):
                await result(rt, name=name)


async def test_many_open_turns_are_adopted_within_the_limits_and_fairly(autojump_clock):
    storage, order = MemoryStorage(), []
    async with resuming(agent_of(lambda prompt: FOREVER), storage, shutdown_grace=0) as rt:
        for tenant, count in (("a-flood", 300), ("m-flood", 150), ("z-quiet", 2)):
            for number in range(count):
                await session(rt, f"c{number}", tenant).start(tenant)

    async def script(prompt):
        order.append((prompt.messages[-1].text, rt.statistics().registry.open_turns))
        await anyio.sleep(1)
        return "ok"

    async with resuming(agent_of(script), storage, max_concurrency=8) as rt:
        await anyio.sleep(0.5)
        with anyio.fail_after(3):
            await session(rt, tenant="newcomer").send("hello")
        await anyio.sleep(65)
        assert rt.statistics().registry.adopted == 452
    assert max(open_turns for _, open_turns in order) <= 2 * 8 + 1
    assert [tenant for tenant, _ in order[:40]].count("z-quiet") == 2


async def test_while_a_format_1_process_lives_a_turn_is_interrupted_as_before(autojump_clock):
    storage = MemoryStorage()
    connection = Connection(storage, oldest_version=1)
    async with resuming(agent_of(lambda p: FOREVER), connection, shutdown_grace=0) as rt:
        await session(rt, "during").start("q")
        connection.oldest_version = None
        await anyio.sleep(3)
        await session(rt, "after").start("q")
    async with resuming(agent_of(), storage, False) as rt:
        assert await statuses(session(rt, "during")) == ["interrupted"]
        assert await statuses(session(rt, "after")) == ["queued"]


@pytest.mark.parametrize("way", ["start", "stream"])
async def test_without_resume_a_retry_carries_on_the_turn_of_a_dead_process(way, autojump_clock):
    storage = MemoryStorage()
    async with crashing(agent_of([FOREVER]), storage) as rt:
        await session(rt).start("q", request_id="r")
    async with resuming(agent_of([["Ag", 1, "ain"]]), storage, False) as rt:
        if way == "start":
            await session(rt).start("q", request_id="r")
            assert (await result(rt)).text == "Again"
        else:
            async with session(rt).stream("q", request_id="r") as turn:
                assert await first_piece(turn) == "Ag"
                assert (await turn.result()).text == "Again"
        assert texts(await session(rt).history()) == ["q", "Again"]


async def test_a_retry_that_later_turns_have_overtaken_ends_as_interrupted(autojump_clock):
    storage = MemoryStorage()
    async with crashing(agent_of([FOREVER]), storage) as rt:
        await session(rt).start("q", request_id="r")
    async with resuming(agent_of(), storage, False) as rt:
        turn = await session(rt).start("q", request_id="r")
        await session(rt).start("later")
        with anyio.fail_after(30), pytest.raises(ClosedError, match="interrupted"):
            await turn.result()


@pytest.mark.parametrize(
    "options",
    [{"name": ""}, {"name": "(unnamed)"}, {"context": 1}, {"on_resume": len}, {"max_attempts": 0}],
)
async def test_wrong_settings_are_refused(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Resume(**options)


async def test_a_closing_process_does_not_go_on_reading_a_turn_that_another_runs(autojump_clock):
    storage, agent = MemoryStorage(), agent_of(ScriptedModel(delay=FOREVER))
    async with resuming(agent, storage) as other, resuming(agent, storage) as closing:
        await session(other).start("Hi")
        turn = await session(closing).turn(1)
        closing.begin_shutdown()
        with anyio.fail_after(1), pytest.raises(ClosedError, match="still open"):
            await turn.result()
        await turn.cancel()
        assert turn.status == "cancelled"


async def test_a_retry_does_not_revive_a_turn_that_was_cancelled_after_its_process_died(
    autojump_clock,
):
    storage, model = MemoryStorage(), ScriptedModel()
    async with crashing(agent_of([FOREVER]), storage) as rt:
        await session(rt).start("q", request_id="r")
    async with resuming(agent_of(model), storage, False) as rt:
        turn = await session(rt).start("q", request_id="r")
        await turn.cancel()
        await anyio.sleep(5)
        assert (await statuses(session(rt)), model.prompts) == (["cancelled"], [])


async def test_a_cancellation_that_storage_missed_still_keeps_the_turn_from_resuming(
    autojump_clock,
):
    storage, model = FlakyStorage(), ScriptedModel([FOREVER, "Resumed"])
    async with resuming(agent_of(model), storage) as rt:
        async with session(rt).stream("q"):
            await model.wait_for_calls(1)
            storage.down = True
        await anyio.sleep(1)
        storage.down = False
        await anyio.sleep(5)
        assert await statuses(session(rt)) == ["cancelled"]


async def test_turns_on_their_last_attempt_hide_no_other_turn_of_their_tenant(autojump_clock):
    storage, resume = MemoryStorage(), Resume(max_attempts=2)
    async with crashing(agent_of(lambda prompt: FOREVER), storage, resume=resume) as rt:
        for number in range(150):
            await session(rt, f"a{number}").start("q")
    async with resuming(agent_of(lambda p: FOREVER), storage, resume, shutdown_grace=0) as rt:
        await session(rt, "z").start("healthy")
        await anyio.sleep(15)
    model = ScriptedModel(lambda prompt: [5, "ok"])
    async with resuming(agent_of(model), storage, resume, shutdown_grace=0):
        await anyio.sleep(1)
        assert sorted(texts(prompt)[0] for prompt in model.prompts) == ["healthy", "q"]


@pytest.mark.parametrize(("context", "status"), [("db", "failed"), (None, "completed")])
async def test_a_hung_context_fails_only_a_turn_that_had_one(context, status, autojump_clock):
    storage, resume = MemoryStorage(), Resume(context=lambda key, metadata: anyio.sleep_forever())
    async with resuming(agent_of([FOREVER]), storage, resume, shutdown_grace=0) as rt:
        await session(rt).start("q", context=context)
    async with resuming(agent_of(), storage, resume) as rt:
        await anyio.sleep(62)
        assert await statuses(session(rt)) == [status]


async def test_hung_calls_of_on_resume_are_bounded_and_hold_up_only_their_tenant(autojump_clock):
    storage, called = MemoryStorage(), Counter()

    async def hang(key, turn):
        called[key.tenant] += 1
        await anyio.sleep_forever()

    async with resuming(agent_of(lambda prompt: FOREVER), storage, shutdown_grace=0) as rt:
        for tenant, count in (("flood", 40), ("quiet", 1)):
            for number in range(count):
                await session(rt, f"c{number}", tenant).start("q")
    async with resuming(agent_of(), storage, Resume(on_resume=hang), max_pending=8):
        await anyio.sleep(30)
    assert called["quiet"] == 1
    assert 1 <= called["flood"] <= 8
