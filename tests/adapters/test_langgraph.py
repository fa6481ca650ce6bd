"""What only LangGraph has. The shared promises are in test_every_adapter.py."""

import json
import operator
from base64 import b64encode
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, TypedDict

import anyio
import ormsgpack
import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, PIIMiddleware, before_model
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import EXT_CONSTRUCTOR_SINGLE_ARG
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from runtime import (
    Attachment,
    Handler,
    InvalidInputError,
    Limits,
    ModelError,
    ReasoningEvent,
    SlidingWindow,
    TextEvent,
    open_runtime,
)
from runtime.adapters import LangGraph
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import HttpError, ScriptedServer, Thought
from tests.adapters.kits.langgraph import open_model
from tests.adapters.test_every_adapter import REFUND, Shop, said, until
from tests.kit import call, session, texts
from tests.transfer.kit import dump

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def scripted(script=None, **settings):
    async with ScriptedServer(script) as server, open_model(server.base_url, **settings) as model:
        yield server, model


@asynccontextmanager
async def chatting(graph, storage="memory://", **options):
    async with open_runtime(LangGraph(graph, **options), storage=storage) as rt:
        yield session(rt)


def chain(*nodes, state=MessagesState, **settings):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(**settings)


def side_by_side(*nodes):
    builder = StateGraph(MessagesState)
    for name, node in nodes:
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile()


def asking(model):
    async def ask(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return ask


async def streamed(turn):
    return "".join([event.text async for event in turn.events() if isinstance(event, TextEvent)])


@dataclass
class Item:
    name: str


class Cart(MessagesState):
    items: Annotated[list[Item], operator.add]
    log: Annotated[list[str], DeltaChannel(lambda old, writes: sum(writes, old))]


async def add_item(state: Cart):
    name = state["messages"][-1].text
    before = [item.name for item in state["items"]]
    assert state["log"] == before
    return {"items": [Item(name)], "log": [name], "messages": [AIMessage(f"had {before}")]}


async def test_other_keys_outlive_the_window_and_a_restart_and_follow_edits_and_forks(sqlite):
    graph = chain(add_item, state=Cart, checkpointer=(own := InMemorySaver()))
    async with chatting(graph, sqlite, memory=SlidingWindow(2)) as chat:
        for name in "abc":
            await chat.send(name)
    async with chatting(graph, sqlite, memory=SlidingWindow(2)) as chat:
        assert (await chat.send("d")).text == "had ['a', 'b', 'c']"
        assert (await chat.regenerate()).text == "had ['a', 'b', 'c']"
        fork = await chat.fork("fork", before=3)
        assert (await chat.send("x", replace=2)).text == "had ['a']"
        assert (await fork.send("y")).text == "had ['a', 'b']"
        assert (await chat.send("z")).text == "had ['a', 'x']"
    assert graph.checkpointer is own
    assert not own.storage


async def test_a_replaced_turn_leaves_the_prompt_and_its_tools_are_named():
    async with (
        scripted(["a1", REFUND, "a2", "a3"]) as (server, model),
        chatting(create_agent(model, [Shop().refund])) as chat,
    ):
        await chat.send("q1")
        await chat.send("q2")
        await chat.send("q3", replace=2)
    assert said(server.prompts[-1]) == ["q1", "a1", "q3"]
    assert "Refunded 42." in server.prompts[-1].messages[0].text


async def test_a_retry_skips_the_nodes_and_tasks_that_finished(sqlite):
    ran = []

    @task
    async def charge():
        ran.append("charge")
        return Item("paid")

    async def first(state):
        ran.append("first")
        return {"messages": [AIMessage("one")]}

    async def second(state):
        ran.append("second")
        paid = await charge()
        if ran.count("second") == 1:
            raise OSError("hunter2")
        return {"messages": [AIMessage(f"{state['messages'][-1].text} {paid.name}")]}

    storage = MemoryStorage()
    async with chatting(chain(first, second), storage, types=[Item]) as chat:
        with pytest.raises(OSError, match="hunter2"):
            await chat.send("Go", request_id="r")
        assert (await chat.send("Go", request_id="r")).text == "one paid"
    assert ran == ["first", "second", "charge", "second"]
    assert b"hunter2" not in await dump(storage)


async def test_each_interrupt_waits_across_a_restart_and_returns_its_answer(sqlite):
    async def book(state):
        day, seats = interrupt("Which day?"), interrupt({"ask": "seats"})
        return {"messages": [AIMessage(f"{day} {seats['__given__']}")]}

    async with chatting(chain(book), sqlite) as chat:
        await (await chat.start("Book")).pending()
    for value, answer in (("Which day?", "Monday"), ({"ask": "seats"}, {"__given__": 2})):
        async with chatting(chain(book), sqlite) as chat:
            [pending] = await (turn := await chat.turn(1)).pending()
            assert (pending.name, pending.kind) == ("interrupt", "answer")
            assert json.loads(pending.arguments) == {"value": value}
            await turn.answer(pending.id, answer)
            await turn.pending()
    async with chatting(chain(book), sqlite) as chat:
        assert (await chat.history())[-1].text == "Monday 2"


async def test_interrupts_in_parallel_branches_can_be_approvals():
    def asks(name):
        return name, lambda state: {"messages": [AIMessage(f"{name} {interrupt(name)}")]}

    async with chatting(side_by_side(asks("a"), asks("b")), interrupts="approval") as chat:
        for denied, reply in (("a", "b True"), ("b", "b False")):
            turn = await chat.start("Go")
            for pending in await turn.pending():
                assert (pending.kind, pending.by) == ("approval", "host")
                is_denied = json.loads(pending.arguments)["value"] == denied
                await (turn.deny if is_denied else turn.approve)(pending.id)
            assert (await turn.result()).text == reply


async def test_an_interrupt_in_a_tool_runs_neither_its_sibling_nor_the_model_again(sqlite):
    shop = Shop()

    def pick() -> str:
        """Pick a day."""
        return f"Booked {interrupt('Which day?')}."

    async with scripted([[call("pick", "p"), REFUND], "Done.", "Bye."]) as (server, model):
        builder = StateGraph(MessagesState).add_node(asking(model)).add_edge(START, "ask")
        builder.add_node(ToolNode([pick, shop.refund])).add_edge("tools", "ask")
        graph = builder.add_conditional_edges("ask", tools_condition).compile()
        async with chatting(graph, sqlite) as chat:
            [pending] = await (await chat.start("Go")).pending()
        async with chatting(graph, sqlite) as chat:
            await (turn := await chat.turn(1)).answer(pending.id, "Monday")
            await turn.result()
            await chat.send("Thanks")
    assert shop.refunds == [42]
    for prompt in server.prompts[1:]:
        assert said(prompt)[:4] == ["Go", "", "Booked Monday.", "Refunded 42."]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_one_call_is_approved_and_its_twin_denied(mode):
    shop = Shop()
    review = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)
    script = [[call("refund", "a", order=1), call("refund", "b", order=2)], "Done."]
    async with (
        scripted(script) as (server, model),
        chatting(create_agent(model, [shop.refund], middleware=[review])) as chat,
    ):
        turn = await chat.start("Go")
        first, second = await turn.pending()
        await turn.deny(first.id, "Too late.")
        await turn.approve(second.id)
        await turn.result()
        assert len(await chat.history()) == 5
    assert shop.refunds == [2]
    results = {each.tool_call_id: each.text for each in server.prompts[1].messages}
    assert "Too late." in results["a"]
    assert results["b"] == "Refunded 2."


async def test_an_agent_inside_a_tool_shares_one_slot_is_silent_and_can_ask_for_approval():
    shop = Shop()
    async with scripted([call("delegate", "d"), REFUND, "inner " * 50, "Done."]) as (_, model):
        review = HumanInTheLoopMiddleware({"refund": True})
        inner = create_agent(model, [shop.refund], middleware=[review])

        async def delegate() -> str:
            """Delegate."""
            await inner.ainvoke({"messages": ["Help"]})
            return "Delegated."

        adapter, limits = LangGraph(create_agent(model, [delegate])), Limits(max_concurrency=1)
        async with open_runtime(adapter, storage="memory://", limits=limits) as rt:
            turn = await session(rt).start("Go")
            [pending] = await turn.pending()
            assert (pending.name, pending.arguments) == ("refund", '{"order":42}')
            await turn.approve(pending.id)
            assert await streamed(turn) == "Done."
            assert (await turn.result()).usage.output_tokens > 50
    assert shop.refunds == [42]


async def test_the_tools_of_parallel_subgraphs_run_once_through_a_failure():
    shop, both_ran = Shop(), anyio.Event()
    arrivals = []

    def script(prompt):
        name = prompt.messages[0].text
        is_first = prompt.messages[-1].role == "user"
        return call("refund", "same-id", order=int(name)) if is_first else f"Done {name}."

    @before_model
    async def fail_once(state, runtime):
        if state["messages"][-1].type == "tool" and not both_ran.is_set():
            arrivals.append(None)
            if len(arrivals) == 2:
                both_ran.set()
            await both_ran.wait()
            raise OSError

    async with scripted(script) as (server, model):
        agents = [
            (name, create_agent(model, [shop.refund], system_prompt=name, middleware=[fail_once]))
            for name in "12"
        ]
        async with chatting(side_by_side(*agents)) as chat:
            with pytest.raises(OSError):  # noqa: PT011
                await chat.send("Go", request_id="r")
            assert (await chat.send("Go", request_id="r")).text == "Done 2."
            history = await chat.history()
    assert (sorted(shop.refunds), len(server.prompts)) == ([1, 2], 4)
    assert sum(each.role == "tool" for each in history) == 2


async def test_calls_that_share_an_id_each_run_once():
    shop = Shop()
    calls = [{"id": "same", "name": "refund", "args": {"order": order}} for order in (1, 2)]
    decide = "decide", lambda state: {"messages": [AIMessage("", tool_calls=calls)]}
    async with chatting(chain(decide, ("tools", ToolNode([shop.refund])))) as chat:
        assert (await chat.send("Go")).text == "Refunded 2."
    assert shop.refunds == [1, 2]


async def test_the_state_outlives_turns_that_failed_or_were_not_the_graphs(sqlite):
    async def picky(state: Cart):
        assert state["messages"][-1].text != "bad"
        return await add_item(state)

    graph = chain(picky, state=Cart)
    async with chatting(graph, sqlite, memory=SlidingWindow(2)) as chat:
        await chat.send("a")
        await chat.send("replaced")
        with pytest.raises(AssertionError):
            await chat.send("bad", replace=2)
        await chat.append([{"role": role, "content": "Hi"} for role in ("user", "assistant") * 110])
    async with chatting(graph, sqlite, memory=SlidingWindow(2)) as chat:
        assert (await chat.send("b")).text == "had ['a']"


async def test_a_tool_gets_the_context_and_its_command_survives_a_siblings_crash():
    class State(AgentState):
        owner: str

    ran, has_claimed = [], anyio.Event()

    async def claim(runtime: ToolRuntime[str]) -> Command:
        """Claim."""
        ran.append("claim")
        has_claimed.set()
        done = ToolMessage("Claimed.", tool_call_id=runtime.tool_call_id)
        return Command(update={"owner": runtime.context, "messages": [done]})

    async def crash() -> str:
        """Crash."""
        ran.append("crash")
        await has_claimed.wait()
        raise OSError("hunter2")

    async def report(state: State, runtime: Runtime[str]):
        return {"messages": [AIMessage(f"{state['owner']} {runtime.context}")]}

    async with scripted([[call("claim", "a"), call("crash", "b")]]) as (_, model):
        tools = "tools", ToolNode([claim, crash])
        async with chatting(chain(asking(model), tools, report, state=State)) as chat:
            with pytest.raises(OSError, match="hunter2"):
                await chat.send("Go", request_id="r", context="Ann")
            assert (await chat.send("Go", request_id="r", context="Bob")).text == "Ann Bob"
            assert "hunter2" not in repr(await chat.history())
    assert sorted(ran) == ["claim", "crash"]


async def test_tools_that_a_node_runs_itself_are_shown_afterwards():
    refund = tool(Shop().refund)
    async with scripted([["Looking.", REFUND], "Done."]) as (_, model):

        async def loop(state):
            new = [await model.ainvoke(state["messages"])]
            new.append(await refund.ainvoke(new[0].tool_calls[0]))
            return {"messages": [*new, await model.ainvoke(state["messages"] + new)]}

        async with chatting(chain(loop)) as chat:
            await chat.send("Go")
            assert texts(await chat.history()) == ["Go", "Looking.", "Refunded 42.", "Done."]


async def test_a_sync_node_waits_for_a_slot_streams_and_reports_usage():
    gate = anyio.Event()
    async with scripted(lambda prompt: ["Hello ", gate, "there."]) as (server, model):
        graph = chain(("ask", lambda state: {"messages": [model.invoke(state["messages"])]}))
        limits = Limits(max_concurrency=1)
        async with open_runtime(LangGraph(graph), storage="memory://", limits=limits) as rt:
            turns = [await session(rt, name).start("Hi") for name in "abc"]
            await until(lambda: rt.statistics().pool.waiting == 2 and server.requests)
            await turns[2].cancel()
            gate.set()
            for turn in turns[:2]:
                assert await streamed(turn) == "Hello there."
                assert (await turn.result()).usage.output_tokens > 0
            assert rt.statistics().pool.running == 0


async def test_a_graph_that_is_handed_over_lets_its_tool_finish_and_goes_on_elsewhere():
    shop, storage, gate = Shop(), MemoryStorage(), anyio.Event()

    async def refund(order: int) -> str:
        """Refund an order."""
        result = await shop.refund(order)
        await gate.wait()
        return result

    async def open_gate_on_close(rt):
        await until(lambda: session(rt)._parts.registry.is_closing)
        gate.set()

    async with scripted([REFUND, "Done."]) as (server, model):
        adapter = LangGraph(create_agent(model, [refund]))
        async with (
            anyio.create_task_group() as tasks,
            open_runtime(adapter, storage=storage, resume=True) as rt,
        ):
            await session(rt).start("Go")
            await shop.has_started.wait()
            tasks.start_soon(open_gate_on_close, rt)
        async with open_runtime(adapter, storage=storage, resume=True) as rt:
            assert (await (await session(rt).turn(1)).result()).text == "Done."
    assert (shop.refunds, said(server.prompts[1])[-1]) == ([42], "Refunded 42.")


async def test_a_blocking_call_in_an_async_node_does_not_deadlock():
    async def ask(state):
        return {"messages": [FakeListChatModel(responses=["Hello."]).invoke(state["messages"])]}

    async with chatting(chain(ask)) as chat:
        assert (await chat.send("Hi")).text == "Hello."


@pytest.mark.parametrize(
    ("tags", "options", "history"),
    [
        ([], {}, ["Go", "billing", "Hello."]),
        (["nostream"], {}, ["Go", "Hello."]),
        ([], {"stream_from": ["ask"]}, ["Go", "Hello."]),
    ],
)
async def test_a_routers_words_are_not_the_reply_and_can_be_hidden(tags, options, history):
    async with scripted(["billing", "Hello."]) as (_, model):

        async def route(state):
            await model.ainvoke("Which desk?", {"tags": tags})

        async with chatting(chain(route, asking(model)), **options) as chat:
            assert (await chat.send("Go")).text == "Hello."
            assert texts(await chat.history()) == history


async def test_reasoning_is_streamed_and_goes_back_as_the_provider_gave_it(sqlite):
    script = [[Thought("Hm."), "One."], "Two."]
    async with scripted(script, name="gpt-6-sol", use_responses_api=True) as (server, model):
        async with chatting(create_agent(model), sqlite) as chat:
            events = [event async for event in (await chat.start("1")).events()]
        async with chatting(create_agent(model), sqlite) as chat:
            await chat.send("2")
    assert [event.text for event in events if isinstance(event, ReasoningEvent)] == ["Hm."]
    [sealed] = [item for item in server.requests[1].body["input"] if "encrypted_content" in item]
    assert sealed["encrypted_content"]


class Ticket(BaseModel):
    urgent: bool


async def test_a_structured_response_is_the_reply():
    async with scripted([call("Ticket", urgent=True), call("Ticket", urgent=False)]) as (_, model):
        agent = create_agent(model, response_format=ToolStrategy(Ticket))
        async with chatting(agent) as chat:
            assert (await chat.send("Sort", output=Ticket)).output == Ticket(urgent=True)
            assert (await chat.send("Again")).text == '{"urgent":false}'


async def test_a_pydantic_state_works_and_a_nodes_structured_call_is_hidden():
    class State(BaseModel):
        messages: Annotated[list, operator.add]
        ticket: Ticket | None = None

    shop = Shop()
    script = [["Hidden.", call("Ticket", urgent=True)], REFUND, REFUND]
    async with scripted(script) as (_, model):
        sorter = model.with_structured_output(Ticket, method="function_calling")

        async def sort(state: State):
            ticket = state.ticket or await sorter.ainvoke("Sort")
            assert ticket == Ticket(urgent=True)
            return {"ticket": ticket, "messages": [await model.ainvoke(state.messages)]}

        tools = "tools", ToolNode([shop.refund]).with_fallbacks([ToolNode([])])
        async with chatting(chain(sort, tools, state=State)) as chat:
            assert [await streamed(await chat.start("Go")) for _ in "12"] == ["Refunded 42."] * 2
    assert shop.refunds == [42, 42]


async def test_a_redacted_question_stays_redacted_and_its_file_is_stored_once():
    pdf, storage = b"%PDF-1.4 a receipt", MemoryStorage()
    async with scripted() as (server, model):
        agent = create_agent(model, middleware=[PIIMiddleware("email")])
        async with chatting(agent, storage) as chat:
            await chat.send("I am ann@example.com")
            await chat.send("Read it.", attachments=[Attachment(pdf, "application/pdf")])
            await chat.send("Again.")
    assert said(server.prompts[-1])[0] == "I am [REDACTED_EMAIL]"
    assert list(server.prompts[-1].attachments.values()) == [pdf]
    assert (await dump(storage)).count(b"JVBERi") == 1


async def test_a_redacted_burst_keeps_its_messages_once_and_their_authors():
    async with (
        scripted() as (server, model),
        chatting(create_agent(model, middleware=[PIIMiddleware("email")])) as chat,
    ):
        await chat.start("I am ann@example.com", author="Ann", on_busy="merge", quiet=60)
        await chat.send("Hello.", author="Bob", on_busy="merge")
        await chat.send("Again.", author="Bob")
    assert said(server.prompts[-1])[0] == '"Ann": I am [REDACTED_EMAIL]\n\n"Bob": Hello.'


async def test_a_429_is_our_error_and_pauses_the_model():
    async with (
        scripted([HttpError(429, headers={"Retry-After": "7"})]) as (_, model),
        chatting(create_agent(model)) as chat,
    ):
        with pytest.raises(ModelError) as caught:
            await chat.send("Go")
        assert chat._parts.services.pool.slots.statistics().throttled == 1
    assert (caught.value.kind, caught.value.retry_after) == ("rate_limit", 7)


async def test_stored_state_cannot_name_a_class_that_the_graph_does_not_have():
    class State(MessagesState):
        note: str

    async def plant(turn):
        named = ormsgpack.packb(["fractions", "Fraction", "1/2"])
        data = ormsgpack.packb(ormsgpack.Ext(EXT_CONSTRUCTOR_SINGLE_ARG, named))
        turn.keep("langgraph_state", {"note": {"msgpack": b64encode(data).decode()}})
        return "Planted."

    show = "show", lambda state: {"messages": [AIMessage(repr(state["note"]))]}
    async with chatting(chain(show, state=State)) as chat:
        await chat.send("Plant", agent=Handler(plant))
        assert (await chat.send("Show")).text == "'1/2'"


async def test_checkpoints_do_not_store_the_history_again():
    def script(prompt):
        return REFUND if prompt.messages[-1].role == "user" else "word " * 40

    storage, sizes = MemoryStorage(), []
    async with (
        scripted(script) as (_, model),
        chatting(create_agent(model, [Shop().refund]), storage) as chat,
    ):
        for _ in range(3):
            await chat.send("word " * 40)
            sizes.append(len(await dump(storage)))
    assert sizes[2] - sizes[1] <= (sizes[1] - sizes[0]) * 1.02


async def test_what_cannot_be_hosted_or_stored_is_named():
    class NoMessages(TypedDict):
        text: str

    class Client(MessagesState):
        client: object

    node = "node", lambda state: {"client": object()}
    with pytest.raises(InvalidInputError, match=r"compile\(\) returns, not StateGraph"):
        LangGraph(StateGraph(MessagesState))
    with pytest.raises(InvalidInputError, match="the key 'messages'"):
        LangGraph(chain(node, state=NoMessages))
    with pytest.raises(InvalidInputError, match="interrupt_before"):
        LangGraph(chain(node, interrupt_before=["node"]))
    with pytest.raises(InvalidInputError, match="stream_from"):
        LangGraph(chain(node), stream_from="node")
    async with chatting(chain(node, state=Client)) as chat:
        with pytest.raises(InvalidInputError, match="'client' cannot be stored"):
            await chat.send("Go")


async def test_the_usage_at_a_streams_start_is_not_taken_for_that_of_a_broken_call():
    class Breaks(FakeListChatModel):
        async def _astream(self, *args, **options):
            usage = {"input_tokens": 5, "output_tokens": 1, "total_tokens": 6}
            yield ChatGenerationChunk(message=AIMessageChunk("x" * 900, usage_metadata=usage))
            raise TimeoutError

    async def node(state):
        async for _ in Breaks(responses=[]).astream(state["messages"]):
            pass

    async with open_runtime(LangGraph(chain(node)), storage="memory://") as rt:
        with pytest.raises((TimeoutError, ModelError)):
            await session(rt).send("Go")
        [row] = await rt.charges("acme")
    assert (row.calls, row.usage.output_tokens, row.estimated) == (1, 200, row.usage)


async def test_the_refusal_of_a_tools_own_model_shortens_no_history():
    async def delegate() -> str:
        """Ask."""
        return (await model.ainvoke("Help")).text

    async with (
        scripted(["ok", call("delegate"), HttpError(400), "Healed."]) as (_, model),
        chatting(create_agent(model, [delegate])) as chat,
    ):
        await chat.send("word " * 1000)
        with pytest.raises(ModelError, match="400"):
            await chat.send("Go")


async def test_healing_repeats_no_finished_step_and_frees_the_slots_of_other_branches():
    began, aside, ran = anyio.Event(), anyio.Event(), []

    async def first(state):
        ran.append(1)

    def side(state):  # Its thread outlives the run that fails.
        if len(ran) == 2 and not began.is_set():
            model.invoke("Aside", {"tags": ["nostream"]})

    async def main(state):
        if len(ran) == 2:
            await began.wait()
        return {"messages": [await model.ainvoke(state["messages"])]}

    def script(prompt):
        if prompt.messages[-1].text == "Aside":
            began.set()
            return [aside, "Late."]
        if len(ran) == 2 and len("".join(texts(prompt))) > 4000:
            return HttpError(400)
        slots.append(rt.statistics().pool.running)
        return "ok"

    slots, builder = [], StateGraph(MessagesState).add_sequence([first, main]).add_node(side)
    graph = builder.add_edge(START, "first").add_edge("first", "side").compile()
    async with (
        scripted(script) as (_, model),
        open_runtime(LangGraph(graph), storage="memory://") as rt,
    ):
        await session(rt).send("word " * 1000)
        try:
            assert (await session(rt).send("Go")).text == "ok"
        finally:
            aside.set()
    assert (ran, slots) == ([1, 1], [1, 1])
