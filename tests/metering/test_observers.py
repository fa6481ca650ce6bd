from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import SimpleNamespace

import anyio
import pytest

from runtime import (
    Agent,
    Handler,
    Identity,
    InvalidInputError,
    Limits,
    ModelError,
    Operation,
    OverloadedError,
    RollingSummary,
    SessionBusyError,
    Tool,
    ToolError,
    Usage,
    open_runtime,
)
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import call, dialogue, first_piece, session

pytestmark = pytest.mark.anyio

inside = ContextVar("inside", default=())


class Recorder:
    """Keeps what ended, in order, and marks what runs inside each operation or call."""

    def __init__(self):
        self.operations, self.calls, self.texts = [], [], 0

    @contextmanager
    def _watch(self, subject, name, ended):
        token = inside.set((*inside.get(), name))
        yield SimpleNamespace(
            first_text=self._count_text, end=lambda outcome: ended.append((subject, outcome))
        )
        inside.reset(token)

    def _count_text(self):
        self.texts += 1

    def __call__(self, operation):
        return self._watch(operation, operation.route, self.operations)

    def observe_call(self, call):
        return self._watch(call, call.name, self.calls)

    @property
    def turns(self):
        return [(op.route, end.status, end.repeat) for op, end in self.operations]

    @property
    def called(self):
        return [(call.name, call.purpose, end.status) for call, end in self.calls]


def observed(agent, *observers, **options):
    return open_runtime(agent, **{"storage": "memory://", **options}, observers=observers)


async def test_a_hosts_own_turn_is_observed_with_each_attempt_and_tool(caplog):
    seen, heard = [], Recorder()

    def find() -> str:
        """Find an order."""
        seen.append(inside.get())
        raise ToolError("No such order.")

    busy = ModelError("Busy", kind="unavailable", retry_after=0)
    model = ScriptedModel([busy, call("find"), "Not found"], name="m", max_retries=1)
    async with observed(Agent(model, tools=[find]), heard) as rt:
        reply = await session(rt).send("Where?")
        ((operation, outcome),) = heard.operations

    assert (operation.identity, operation.model) == (Identity("acme", "u1"), "m")
    assert operation.messages == [{"role": "user", "content": "Where?"}]
    assert (outcome.reply, outcome.turn, heard.texts) == (reply, 1, 1)
    statuses = [("m", "failed"), ("m", "completed"), ("find", "failed"), ("m", "completed")]
    assert [(name, status) for name, _, status in heard.called] == statuses
    assert sum((end.usage for _, end in heard.calls), Usage(0, 0)) == reply.usage
    assert seen == [("direct", "find")]
    assert "observer failed" not in caplog.text


async def test_summaries_and_stateless_calls_are_observed():
    heard, model = Recorder(), ScriptedModel(name="m")
    async with observed(Agent(model, memory=RollingSummary(model=model)), heard) as rt:
        await rt.scope("acme", "u1").complete([{"role": "user", "content": "Hi"}])
        await session(rt).append(dialogue(60))
        await session(rt).summarize()
    assert [(op.conversation, end.status) for op, end in heard.operations] == [(None, "completed")]
    assert {purpose for _, purpose, _ in heard.called} == {"complete", "summary"}


async def test_a_handlers_calls_are_observed_even_if_it_never_ends_them():
    async def body(turn):
        async with turn.model_slot("own") as slot:
            slot.report_usage(Usage(3, 4))
        await turn.begin_round([call("a", "1"), call("b", "2")])
        await turn.start_call("1")
        await turn.finish_call("1", "Done")
        await turn.start_call("2")
        await turn.model_slot("left").__aenter__()
        turn.text("Half")
        await anyio.sleep_forever()

    heard = Recorder()
    async with observed(Handler(body), heard) as rt, session(rt).stream("Go") as turn:
        await first_piece(turn)
    statuses = {name: status for name, _, status in heard.called}
    assert statuses == {"own": "completed", "a": "completed", "b": "cancelled", "left": "cancelled"}
    assert heard.calls[0][1].usage == Usage(3, 4)
    assert heard.turns == [("direct", "cancelled", False)]


async def test_refusals_are_observed_whether_the_process_or_storage_refuses():
    heard, go = Recorder(), anyio.Event()
    limits = Limits(max_pending=2, tenant_share=1)
    async with observed(Agent(ScriptedModel(lambda _: [go, "Ok"])), heard, limits=limits) as rt:
        await session(rt).start("One")
        with pytest.raises(SessionBusyError):
            await session(rt).send("Two", on_busy="reject")
        await session(rt).start("Three")
        with pytest.raises(OverloadedError):
            await session(rt).send("Four")
        refusals = [(end.status, type(end.error)) for _, end in heard.operations]
        go.set()
    assert refusals == [(None, SessionBusyError), (None, OverloadedError)]


async def test_a_turn_counts_once_however_many_requests_and_processes_repeat_it():
    heard, go, storage = Recorder(), anyio.Event(), MemoryStorage()
    agent = Agent(ScriptedModel([[go, "Once"]]))
    async with (
        observed(agent, heard, storage=storage) as one,
        observed(agent, heard, storage=storage) as other,
    ):
        for rt in (other, *[one] * 2, *[other] * 40):
            turn = await session(rt).start("Hi", request_id="r")
        go.set()
        await turn.result()
        await session(one).send("Hi", request_id="r")
        await anyio.wait_all_tasks_blocked()
    assert len(heard.turns) == 44
    assert [each for each in heard.turns if not each[2]] == [("direct", "completed", False)]
    assert heard.operations[-1][1].reply.text == "Once"


async def test_the_rest_of_a_turn_is_observed_where_the_host_approves_it():
    async def refund() -> str:
        """Refund an order."""
        return "Refunded"

    heard = Recorder()
    agent = Agent(ScriptedModel([call("refund"), "Done"]), tools=[Tool(refund, approval=True)])
    async with observed(agent, heard) as rt:
        turn = await session(rt).start("Refund")
        await turn.approve((await turn.pending())[0].id)
        await turn.result()
    assert heard.turns == [("direct", "waiting", False), ("resumed", "completed", False)]
    assert [name for name, *_ in heard.called].count("refund") == 1


async def test_a_host_names_its_route_for_one_turn():
    heard = Recorder()
    operation = Operation(
        route="slack", identity=Identity("acme", "u1"), conversation="chat", messages=(), model=None
    )
    async with observed(Agent(ScriptedModel()), heard) as rt:
        with rt.observe(operation):
            await session(rt).send("One")
            await session(rt).send("Two")
        with pytest.raises(InvalidInputError), rt.observe(operation):
            await session(rt).send(" ")
    assert [each[:2] for each in heard.turns] == [
        ("slack", "completed"),
        ("direct", "completed"),
        ("slack", None),
    ]


async def test_broken_observers_fail_nothing():
    def lacks_methods(operation):
        return nullcontext()

    lacks_methods.observe_call = lambda call: 1 / 0
    heard = Recorder()
    async with observed(Agent(ScriptedModel(["Fine"])), lacks_methods, heard) as rt:
        assert (await session(rt).send("Hi")).text == "Fine"
    assert (len(heard.operations), len(heard.calls)) == (1, 1)
