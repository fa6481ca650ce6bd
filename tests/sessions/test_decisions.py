"""Turns that wait for a person."""

from datetime import timedelta

import anyio
import pytest

from runtime import (
    Agent,
    Approval,
    ClosedError,
    ConflictError,
    DecisionEvent,
    EndEvent,
    InvalidInputError,
    Limits,
    NotAllowedError,
    NotFoundError,
    Resume,
    Role,
    SessionBusyError,
    TextEvent,
    Tool,
    ToolCallEvent,
    ToolContext,
    ToolResultEvent,
    TurnCancelledError,
    WaitingEvent,
    open_runtime,
)
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from runtime.values.progress import NOT_RUN
from tests.kit import Connection, call, crashing, session, statuses, texts

DATE = {"type": "object", "properties": {"after": {"type": "string"}}}


class Shop:
    """Its model answers "refund" with `calls`, and anything else by repeating it."""

    def __init__(self, *calls, approval=True):
        self.refunds = []
        self._calls = list(calls or [call("refund", amount=40)])
        self.model = ScriptedModel(self._script)
        tools = [Tool(self.refund, approval=approval), self.look]
        self.agent = Agent(self.model, tools=[*tools, Tool.from_schema("pick", "Ask.", DATE)])

    def _script(self, prompt):
        last = prompt.messages[-1]
        return self._calls if last.text.endswith("refund") else ["Said: ", last.text]

    async def refund(self, amount: int, ctx: ToolContext) -> str:
        self.refunds.append(amount if ctx.context is None else (amount, ctx.context))
        return "refunded"

    async def look(self) -> str:
        return "found"

    def open(self, storage="memory://", **options):
        return open_runtime(self.agent, storage=storage, **options)


async def waiting(chat, **options):
    turn = await chat.start("refund", **options)
    return turn, *await turn.pending()


@pytest.fixture
def clock(autojump_clock, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: round(autojump_clock.current_time() * 1e9))
    return autojump_clock


@pytest.mark.anyio
async def test_a_refund_waits_through_a_restart_and_runs_once_with_its_stored_arguments(database):
    shop = Shop(call("refund", "a", amount=40), call("look", "b"))
    async with shop.open(database) as rt:
        turn, pending = await waiting(session(rt))
        assert (turn.status, rt.statistics().registry.open_turns) == ("waiting", 0)
        assert (pending.name, pending.arguments, pending.by) == ("refund", '{"amount": 40}', "host")
        assert texts(await session(rt).history()) == ["refund", "", "found"]
        await session(rt).start("thanks")
    async with shop.open(database) as rt:
        (listed,) = [each async for each in rt.waiting_turns("acme")]
        assert (listed.key, listed.number, listed.calls) == (session(rt).key, 1, (pending,))
        assert [each async for each in rt.waiting_turns("acme", "u2")] == []
        turn = await session(rt).turn(1)
        for _ in range(2):
            await turn.approve(pending.id)
        assert (await turn.result()).text == "Said: found"
        assert await turn.pending() == []
        assert (await (await session(rt).turn(2)).result()).text == "Said: thanks"
        assert [each async for each in rt.waiting_turns("acme")] == []
    assert shop.refunds == [40]


@pytest.mark.anyio
async def test_two_opposite_decisions_at_once_have_one_winner(database):
    shop = Shop()

    async def attempt(decide, pending, winners):
        try:
            await decide(pending.id)
            winners.append(decide.__name__)
        except ConflictError:
            pass

    async with shop.open(database) as one, shop.open(database) as two:
        for name in "abcd":
            turn, pending = await waiting(session(one, name))
            other, winners, before = await session(two, name).turn(1), [], len(shop.refunds)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(attempt, turn.approve, pending, winners)
                tasks.start_soon(attempt, other.deny, pending, winners)
            await turn.result()
            assert (winners, len(shop.refunds) - before) in ((["approve"], 1), (["deny"], 0))


@pytest.mark.trio
class TestOnAVirtualClock:
    async def test_one_reader_gets_every_event_once_and_so_does_one_that_resumes(self, clock):
        async with Shop().open() as rt:
            turn, events = await session(rt).start("refund"), []
            async for event in turn:
                events.append(event)
                if isinstance(event, WaitingEvent):
                    await turn.approve(event.calls[0].id)
            assert list(map(type, events)) == [
                *(ToolCallEvent, WaitingEvent, DecisionEvent, ToolResultEvent),
                *(TextEvent, TextEvent, EndEvent),
            ]
            for index, event in enumerate(events[:4], 1):
                later = (await session(rt).turn(1)).events(after=str(event.position))
                assert [each async for each in later][: 4 - index] == events[index:4]

    async def test_send_goes_on_waiting_while_another_process_decides(self, clock):
        storage, shop = MemoryStorage(), Shop()

        async def deny(rt):
            await anyio.sleep(3600)
            turn = await session(rt).turn(1)
            await turn.deny((await turn.pending())[0].id, "Too much.")

        async with shop.open(storage) as one, shop.open(storage) as two:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(deny, two)
                reply = await session(one).send("refund")
            assert reply.text.endswith("did not run. The reason: Too much.")
            assert (await session(one).history())[2].is_error
        assert shop.refunds == []

    async def test_an_old_approval_cannot_approve_the_next_call_with_the_same_model_id(self, clock):
        shop = Shop()
        async with shop.open() as rt:
            turn, first = await waiting(session(rt))
            await turn.approve(first.id)
            turn, second = await waiting(session(rt))
            assert first.call_id == second.call_id
            for wrong in (first.id, first.call_id):
                with pytest.raises(NotFoundError):
                    await turn.approve(wrong)
        assert shop.refunds == [40]

    async def test_calls_are_decided_one_by_one_and_run_after_the_last_decision(self, clock):
        shop = Shop(*(call("refund", f"c{n}", amount=n) for n in (1, 2)), call("pick", "c3"))
        async with shop.open() as rt:
            turn, one, two, pick = await waiting(session(rt))
            await turn.approve(two.id)
            await turn.answer(pick.id, {"date": "2027-03-01"}, as_user=True)
            await turn.answer(pick.id, {"date": "2027-03-01"})
            assert (await turn.pending(), shop.refunds) == ([one], [])
            for wrong, error in (
                (turn.answer(pick.id, "another"), ConflictError),
                (turn.deny(two.id), ConflictError),
                (turn.answer(one.id, "refunded"), InvalidInputError),
                (turn.approve(pick.id), InvalidInputError),
                (turn.approve(one.id, as_user=True), NotAllowedError),
                (turn.approve(one), InvalidInputError),
            ):
                with pytest.raises(error):
                    await wrong
            await turn.deny(one.id)
            assert (await turn.result()).text == 'Said: {"date":"2027-03-01"}'
        assert shop.refunds == [2]

    @pytest.mark.parametrize("end", ["cancel", "interrupt", "expire", "leave", "delete"])
    async def test_a_turn_that_ends_while_it_waits_never_runs_its_call(self, clock, end):
        shop = Shop(approval=Approval(expires=timedelta(minutes=1)))
        async with shop.open() as rt:
            chat = session(rt)
            async with chat.stream("refund") as turn:
                (pending,) = await turn.pending()
                if end == "expire":
                    await anyio.sleep(63)
                    assert rt.statistics().registry.expired == 1
                elif end == "interrupt":
                    await chat.send("never mind", on_busy="interrupt")
                elif end != "leave":
                    await (turn.cancel() if end == "cancel" else chat.delete())
            with pytest.raises(NotFoundError if end == "delete" else ConflictError):
                await turn.approve(pending.id)
            with pytest.raises(TurnCancelledError):
                await turn.result()
            await chat.send("hello")
        assert shop.refunds == []
        assert (NOT_RUN in texts(shop.model.prompts[-1])) == (end != "delete")

    async def test_a_decision_that_comes_too_late_loses_even_before_a_sweep(self, clock):
        shop = Shop(approval=Approval(expires=timedelta(seconds=0.5)))
        async with shop.open() as rt:
            turn, pending = await waiting(session(rt))
            await anyio.sleep(0.6)
            with pytest.raises(ConflictError, match="cancelled"):
                await turn.approve(pending.id)

    async def test_the_turns_behind_an_expired_one_go_on(self, clock):
        storage, shop = MemoryStorage(), Shop(approval=Approval(expires=timedelta(minutes=1)))
        async with shop.open(storage) as rt:
            await waiting(session(rt))
            await session(rt).start("hello")
        async with shop.open(storage) as rt:
            await anyio.sleep(63)
            assert await statuses(session(rt)) == ["cancelled", "completed"]

    async def test_waiting_turns_and_those_behind_them_take_no_room(self, clock):
        async with Shop().open(limits=Limits(max_pending=4, max_sessions=2)) as rt:
            for name in "abcdefgh":
                await waiting(session(rt, name))
                behind = await session(rt, name).start("hello")
                await anyio.wait_all_tasks_blocked()
            assert (behind.status, rt.statistics().registry.open_turns) == ("queued", 0)
            with pytest.raises(SessionBusyError):
                await session(rt, "a").send("now", on_busy="reject")

    async def test_a_process_full_of_turns_behind_a_waiting_one_still_takes_its_decision(
        self, clock
    ):
        shop = Shop()
        async with shop.open(limits=Limits(max_pending=1)) as rt:
            turn, pending = await waiting(session(rt))
            behind = await session(rt).start("hello", context="cannot be stored")
            await turn.approve(pending.id)
            assert ((await behind.result()).text, shop.refunds) == ("Said: hello", [40])

    async def test_an_idle_process_reads_no_more_for_many_waiting_turns_than_for_one(self, clock):
        async def reads(count):
            connection = Connection(MemoryStorage())
            async with Shop().open(connection, resume=True) as rt:
                for number in range(count):
                    await waiting(session(rt, f"c{number}"))
                await anyio.sleep(5)
                connection.calls.clear()
                await anyio.sleep(60)
                return connection.calls.total()

        assert await reads(200) <= await reads(1) + 3

    async def test_a_decision_must_bring_what_was_never_stored(self, clock):
        storage, shop = MemoryStorage(), Shop()
        async with shop.open(storage) as rt:
            turn, pending = await waiting(session(rt), context="db", agent=shop.agent)
            for options, missing in (({}, "agent"), ({"agent": shop.agent}, "context")):
                with pytest.raises(InvalidInputError, match=f"Pass `{missing}=`"):
                    await turn.approve(pending.id, **options)
            assert await turn.pending() == [pending]
            await turn.approve(pending.id, agent=shop.agent, context="again")
            await turn.result()
            _, pending = await waiting(session(rt), context="db")
        async with shop.open(storage, resume=Resume(context=lambda key, _: "rebuilt")) as rt:
            turn = await session(rt).turn(2)
            await turn.approve(pending.id)
            await turn.result()
        assert shop.refunds == [(40, "again"), (40, "rebuilt")]

    async def test_an_approval_survives_the_crash_of_the_process_that_took_it(self, clock):
        storage, shop = MemoryStorage(), Shop()
        made = anyio.Event()

        async def stuck_after_the_first(key):
            await (anyio.sleep_forever() if made.is_set() else anyio.lowlevel.checkpoint())
            made.set()
            return shop.agent

        async with crashing(stuck_after_the_first, storage, resume=True) as rt:
            turn, pending = await waiting(session(rt))
            await turn.approve(pending.id)
        async with shop.open(storage, resume=True) as rt:
            assert (await (await session(rt).turn(1)).result()).text == "Said: refunded"
        assert shop.refunds == [40]

    async def test_a_context_that_fails_does_not_use_up_the_decision(self, clock):
        shop = Shop()
        async with shop.open(resume=Resume(context=lambda key, metadata: metadata["db"])) as rt:
            turn, pending = await waiting(session(rt), context="db")
            with pytest.raises(KeyError):
                await turn.approve(pending.id)
            await turn.approve(pending.id, context="again")
            await turn.result()
        assert shop.refunds == [(40, "again")]

    async def test_an_app_of_another_name_decides_but_does_not_answer(self, clock):
        storage, shop, other = MemoryStorage(), Shop(), Shop()
        async with shop.open(storage, resume=True) as rt:
            turn, pending = await waiting(session(rt))
            async with other.open(storage, resume=Resume("admin")) as admin:
                await (await session(admin).turn(1)).approve(pending.id)
                await turn.result()
        assert (shop.refunds, other.model.prompts) == ([40], [])

    async def test_many_answers_at_once_take_one_write_each(self, clock):
        async with Shop(*(call("pick", f"c{n}") for n in range(40))).open() as rt:
            turn, *calls = await waiting(session(rt))
            before = rt.statistics().storage.writes
            async with anyio.create_task_group() as tasks:
                for each in calls:
                    tasks.start_soon(turn.answer, each.id, {"a": 1, "b": 2})
            await turn.answer(calls[0].id, {"b": 2, "a": 1})
            await turn.result()
            assert rt.statistics().storage.writes - before == 40 + 1

    async def test_a_denial_does_not_settle_a_call_with_the_same_model_id(self, clock):
        shop = Shop(call("refund", amount=1), call("refund", amount=2))
        async with shop.open() as rt:
            turn, first, second = await waiting(session(rt))
            await turn.deny(first.id)
            await turn.approve(second.id)
            await turn.result()
        assert shop.refunds == [2]

    async def test_a_run_that_fails_at_once_hides_no_event_and_runs_no_call(self, clock):
        shop, asked = Shop(), []

        async def broken_once(key):
            asked.append(key)
            await anyio.sleep(1)
            return None if len(asked) == 2 else shop.agent

        async with open_runtime(broken_once, storage="memory://") as rt:
            turn, pending = await waiting(session(rt))
            await turn.approve(pending.id)
            kinds = [type(event) async for event in turn]
            await session(rt).send("hello")
        assert kinds == [ToolCallEvent, WaitingEvent, DecisionEvent, EndEvent]
        assert NOT_RUN in texts(shop.model.prompts[-1])

    async def test_a_repeat_that_nobody_watches_does_not_poll_a_waiting_turn(self, clock):
        storage, shop = MemoryStorage(), Shop(2, call("refund", amount=1))
        connection = Connection(storage)
        async with shop.open(storage) as one, shop.open(connection) as two:
            for rt in (one, two):
                await session(rt).start("refund", request_id="r")
            await anyio.sleep(5)
            connection.calls.clear()
            await anyio.sleep(60)
            assert connection.calls["turns"] == 0

    async def test_closing_leaves_a_waiting_turn_as_it_is(self, clock):
        storage, shop = MemoryStorage(), Shop()
        async with shop.open(storage) as rt, session(rt).stream("refund") as turn:
            await turn.pending()
            rt.begin_shutdown()
            with pytest.raises(ClosedError, match="still open"):
                await turn.result()
        async with shop.open(storage) as rt:
            assert await statuses(session(rt)) == ["waiting"]

    @pytest.mark.parametrize(
        ("when", "amount", "waits"),
        [
            (lambda arguments: arguments["amount"] > 100, "40", False),
            (lambda arguments, ctx: arguments["amount"] > 100 * ctx.turn, "400", True),
            (lambda arguments: 1 / 0, 1, True),
            (lambda arguments: None, 1, True),
            (None, "no number", False),
        ],
    )
    async def test_only_a_clear_no_or_invalid_arguments_skip_the_wait(
        self, clock, when, amount, waits
    ):
        shop = Shop(call("refund", amount=amount), approval=Approval(when=when))
        async with shop.open() as rt:
            assert bool((await waiting(session(rt)))[1:]) == waits
        assert shop.refunds == ([40] if amount == "40" else [])

    async def test_while_a_format_1_process_lives_a_call_that_would_wait_fails_its_turn(
        self, clock
    ):
        storage, shop = MemoryStorage(), Shop()
        async with shop.open(Connection(storage, oldest_version=1)) as rt:
            with pytest.raises(ConflictError, match="earlier release"):
                await session(rt).send("refund")
            (stored,) = await storage.turns((await storage.session(session(rt).key)).id, 1, 1)
        assert (stored.notes, shop.refunds) == ([], [])

    async def test_a_tool_from_a_schema_gets_its_arguments_and_the_context(self, clock):
        async def lookup(arguments, ctx):
            return [arguments, ctx.turn]

        model = ScriptedModel([[call("find", "a", after="x"), call("find", "b", "[1]")], "Done"])
        agent = Agent(model, tools=[Tool.from_schema("find", "Find it.", DATE, call=lookup)])
        async with open_runtime(agent, storage="memory://") as rt:
            await session(rt).send("q")
        good, bad = (each.text for each in model.prompts[1].messages if each.role is Role.TOOL)
        assert (model.prompts[0].tools[0].parameters, good) == (DATE, '[{"after":"x"},1]')
        assert bad.startswith("Invalid arguments")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Approval(by="anyone"),
        lambda: Approval(when=lambda: True),
        lambda: Approval(expires=60),
        lambda: Tool(len, approval="yes"),
        lambda: Tool.from_schema("pick", "Ask.", {"type": "string"}),
        lambda: Tool.from_schema("pick", "Ask.", DATE, approval=True),
        lambda: Tool.from_schema("no spaces", "Ask.", DATE),
    ],
)
def test_wrong_options_are_refused(make):
    with pytest.raises(InvalidInputError):
        make()
