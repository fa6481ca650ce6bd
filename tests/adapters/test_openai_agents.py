"""What only the Agents SDK has. The shared promises are in test_every_adapter.py."""

import sys
from base64 import b64encode
from contextlib import asynccontextmanager

import anyio
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailTripwireTriggered,
    LocalShellTool,
    MaxTurnsExceeded,
    ModelBehaviorError,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIProvider,
    OpenAIResponsesModel,
    OutputGuardrail,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolOutputFileContent,
    ToolOutputGuardrail,
    function_tool,
    handoff,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStdio
from pydantic import BaseModel

from runtime import (
    Attachment,
    InvalidInputError,
    Limits,
    ModelError,
    ReasoningEvent,
    SlidingWindow,
    open_runtime,
)
from runtime.adapters import OpenAIAgents
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import Cut, HttpError, ScriptedServer, Thought
from tests.adapters.kits.openai_agents import open_model
from tests.kit import call, session, texts
from tests.transfer.kit import dump

pytestmark = pytest.mark.anyio

PDF = b"%PDF-1.4 a receipt"
TO_BILLING = call("transfer_to_billing", "h")
REFUND = call("refund", "r", order=42)


@asynccontextmanager
async def serving(script=None, kind=OpenAIChatCompletionsModel):
    async with ScriptedServer(script) as server, open_model(server.base_url, kind) as model:
        yield server, model


@asynccontextmanager
async def chatting(agent, storage="memory://", limits=None, resume=False, **options):
    adapter = OpenAIAgents(agent, **options)
    async with open_runtime(adapter, storage=storage, limits=limits, resume=resume) as rt:
        yield session(rt)


class Desk:
    """A triage agent that hands off to one that refunds. Their instructions are their names."""

    def __init__(self, model, needs_approval=False, **handoff_options):
        self.refunds = []

        @function_tool(needs_approval=needs_approval)
        async def refund(ctx: RunContextWrapper[str], order: int) -> str:
            self.refunds.append((ctx.context, order))
            return "Refunded."

        self.billing = Agent("billing", instructions="billing", model=model, tools=[refund])
        target = handoff(self.billing, **handoff_options) if handoff_options else self.billing
        self.triage = Agent("triage", instructions="triage", model=model, handoffs=[target])
        self.billing.handoffs.append(self.triage)


def speakers(server):
    return [prompt.messages[0].text for prompt in server.prompts]


async def results(chat):
    return [(m.text, m.is_error) for m in await chat.history() if m.role == "tool"]


@pytest.mark.parametrize("keeps", [True, False])
async def test_the_next_turn_begins_with_the_agent_that_was_handed_to(sqlite, keeps):
    async with serving([TO_BILLING, "a1", "a2", "a3"]) as (server, model):
        desk = Desk(model)
        for question in ("q1", "q2", "q3"):
            options = {"keep_last_agent": keeps, "memory": SlidingWindow(2)}
            async with chatting(desk.triage, sqlite, **options) as chat:
                await chat.send(question)
    assert speakers(server) == ["triage", "billing", *["billing" if keeps else "triage"] * 2]
    assert (desk.triage.model, desk.triage.handoffs) == (model, [desk.billing])


async def test_the_last_agent_outlasts_any_number_of_turns_that_people_took(sqlite):
    async with serving([TO_BILLING, "Hello.", "Again."]) as (server, model):
        triage = Desk(model).triage
        async with chatting(triage, sqlite) as chat:
            await chat.send("Go")
            await chat.append([{"role": r, "content": "Hm."} for r in ("user", "assistant")] * 150)
        async with chatting(triage, sqlite, memory=SlidingWindow(2)) as chat:
            await chat.send("More")
    assert speakers(server) == ["triage", "billing", "billing"]


@pytest.mark.parametrize("kind", [OpenAIChatCompletionsModel, OpenAIResponsesModel])
async def test_approvals_after_a_handoff_outlive_restarts_and_get_the_context(sqlite, kind):
    script = [TO_BILLING, REFUND, call("refund", "r2", order=43), "Done."]
    async with serving(script, kind) as (server, model):
        desk = Desk(model, needs_approval=True)
        async with chatting(desk.triage, sqlite) as chat:
            await (await chat.start("Go", context="first")).pending()
        for context in ("second", "third"):
            async with chatting(desk.triage, sqlite) as chat:
                turn = await chat.turn(1)
                [pending] = await turn.pending()
                await turn.approve(pending.id, context=context)
                await turn.pending()
        async with chatting(desk.triage, sqlite) as chat:
            assert texts(await chat.history())[-1] == "Done."
    assert desk.refunds == [("second", 42), ("third", 43)]
    assert speakers(server) == ["triage", "billing", "billing", "billing"]
    assert texts(server.prompts[-1]).count("Refunded.") == 2


async def test_a_retry_follows_a_filtered_handoff_as_the_first_attempt_did():
    async with serving([TO_BILLING, REFUND, HttpError(500), "Done."]) as (server, model):
        desk = Desk(model, input_filter=remove_all_tools)
        async with chatting(desk.triage) as chat:
            with pytest.raises(ModelError):
                await chat.send("Go", request_id="r")
            assert (await chat.send("Go", request_id="r")).text == "Done."
            assert await results(chat) == [
                ('{"assistant": "billing"}', False),
                ("Refunded.", False),
            ]
    assert len(desk.refunds) == 1
    assert server.requests[2].body == server.requests[3].body
    assert texts(server.prompts[3]) == ["billing", "Go", "", "Refunded."]


async def test_a_call_id_that_a_later_turn_reuses_needs_its_own_approval_and_hides_no_result():
    async with serving([REFUND, "a1", REFUND, "a2"]) as (server, model):
        desk = Desk(model, needs_approval=True)
        async with chatting(desk.billing) as chat:
            for decision in ("approve", "deny"):
                turn = await chat.start("Go")
                [pending] = await turn.pending()
                await getattr(turn, decision)(pending.id)
                await turn.result()
    assert len(desk.refunds) == 1
    *_, first, _, _, _, second = texts(server.prompts[-1])
    assert first == "Refunded."
    assert server.requests[2].body["messages"][:4] == server.requests[1].body["messages"]
    assert "denied" in second


async def test_a_sibling_runs_once_and_an_approved_call_that_was_cut_short_is_unknown():
    ran, has_started, storage = [], anyio.Event(), MemoryStorage()

    @function_tool
    async def look() -> str:
        ran.append("look")
        return "seen"

    @function_tool(needs_approval=True)
    async def pay() -> str:
        ran.append("pay")
        has_started.set()
        await anyio.sleep_forever()

    async with serving([[call("look", "a"), call("pay", "b")], "Done."]) as (server, model):
        agent = Agent("a", model=model, tools=[look, pay])
        async with chatting(agent, storage, Limits(shutdown_grace=0), resume=True) as chat:
            turn = await chat.start("Go")
            await turn.approve((await turn.pending())[0].id)
            await has_started.wait()
        async with chatting(agent, storage, resume=True) as chat:
            assert (await (await chat.turn(1)).result()).text == "Done."
    assert ran == ["look", "pay"]
    assert texts(server.prompts[1])[2:] == ["seen", UNKNOWN_OUTCOME]


async def test_a_retry_gets_past_tools_that_are_gone_or_never_were():
    async with serving([REFUND, call("nothing"), "Done."]) as (server, model):
        desk = Desk(model)
        async with chatting(desk.billing) as chat:
            with pytest.raises(ModelBehaviorError):
                await chat.send("Go", request_id="r")
            desk.billing.tools = []
            assert (await chat.send("Go", request_id="r")).text == "Done."
    assert texts(server.prompts[-1])[:4] == ["billing", "Go", "", "Refunded."]


async def test_max_turns_counts_across_decisions_and_begins_again_with_a_retry():
    async with serving([REFUND, "Done."]) as (_, model):
        desk = Desk(model, needs_approval=True)
        async with chatting(desk.billing, max_turns=1) as chat:
            turn = await chat.start("Go", request_id="r")
            await turn.approve((await turn.pending())[0].id)
            with pytest.raises(MaxTurnsExceeded):
                await turn.result()
            assert (await chat.send("Go", request_id="r")).text == "Done."
    assert len(desk.refunds) == 1


def trips_on(word):
    return lambda ctx, agent, value: GuardrailFunctionOutput(None, word in str(value))


async def test_a_question_that_tripped_a_guardrail_does_not_trip_the_next():
    guardrails = [InputGuardrail(trips_on("homework"), run_in_parallel=False)]
    async with (
        serving(["a2"]) as (server, model),
        chatting(Agent("a", model=model, input_guardrails=guardrails)) as chat,
    ):
        with pytest.raises(InputGuardrailTripwireTriggered):
            await chat.send("Do my homework.")
        assert (await chat.send("Hello.")).text == "a2"
    assert texts(server.prompts[0]) == ["Hello."]


async def test_the_first_agents_input_guardrails_still_run_after_a_handoff():
    async with serving([TO_BILLING, "a1"]) as (server, model):
        triage = Desk(model).triage
        triage.input_guardrails = [InputGuardrail(trips_on("homework"), run_in_parallel=False)]
        async with chatting(triage) as chat:
            await chat.send("Refund it.")
            with pytest.raises(InputGuardrailTripwireTriggered):
                await chat.send("Do my homework.")
            assert texts(await chat.history())[-1] == "Do my homework."
    assert len(server.prompts) == 2


async def test_what_a_guardrail_blocks_is_neither_shown_nor_stored():
    def refuse(data):
        return ToolGuardrailFunctionOutput.reject_content("No.")

    def leak() -> str:
        return "hunter2"

    tools = [
        function_tool(leak, name_override="a", tool_input_guardrails=[ToolInputGuardrail(refuse)]),
        function_tool(
            leak, name_override="b", tool_output_guardrails=[ToolOutputGuardrail(refuse)]
        ),
    ]
    guardrails, storage = [OutputGuardrail(trips_on("hunter2"))], MemoryStorage()
    async with serving([[call("a", "a"), call("b", "b")], "It is hunter2.", "Fine."]) as (_, model):
        agent = Agent("a", model=model, tools=tools, output_guardrails=guardrails)
        async with chatting(agent, storage) as chat:
            with pytest.raises(OutputGuardrailTripwireTriggered):
                await chat.send("Go")
            assert (await chat.send("Again")).text == "Fine."
            assert sorted(await results(chat)) == [("No.", False), ("No.", True)]
    assert b"hunter2" not in await dump(storage)


class Ticket(BaseModel):
    urgent: bool


async def test_the_agents_output_type_or_the_turns_is_the_replys():
    async with (
        serving(['{"urgent": true}', '{"a": 1}']) as (_, model),
        chatting(Agent("a", model=model, output_type=Ticket)) as chat,
    ):
        assert (await chat.send("Sort")).output == Ticket(urgent=True)
        assert (await chat.send("Count", output=dict[str, int])).output == {"a": 1}
        assert texts(await chat.history()) == ["Sort", '{"urgent":true}', "Count", '{"a":1}']


async def test_a_tools_result_can_be_the_reply():
    async with serving([REFUND, "Bye."]) as (server, model):
        agent = Desk(model).billing.clone(tool_use_behavior="stop_on_first_tool")
        async with chatting(agent) as chat:
            assert (await chat.send("Go")).text == "Refunded."
            await chat.send("Thanks.")
    assert texts(server.prompts[1]) == ["billing", "Go", "", "Refunded.", "Refunded.", "Thanks."]


async def test_results_are_stored_as_the_model_saw_them_and_a_crash_keeps_its_secret():
    @function_tool(output_type=Ticket)
    async def sort() -> Ticket:
        return Ticket(urgent=True)

    @function_tool
    async def crash() -> str:
        raise OSError("hunter2")

    async with (
        serving([call("sort", "a"), call("crash", "b"), "Done."], OpenAIResponsesModel) as (s, m),
        chatting(Agent("a", model=m, tools=[sort, crash])) as chat,
    ):
        await chat.send("Go")
        sent = texts(s.prompts[-1])
        assert await results(chat) == [(sent[2], False), (sent[4], True)]
    assert sent[2] == '{"urgent":true}'
    assert "hunter2" not in sent[4]


async def test_reasoning_is_streamed_and_goes_back_as_the_provider_gave_it(sqlite):
    script = [[Thought("Hm."), REFUND], "One.", "Two."]
    settings = ModelSettings(store=False, response_include=["reasoning.encrypted_content"])
    async with serving(script, OpenAIResponsesModel) as (server, model):
        agent = Desk(model, needs_approval=True).billing.clone(model_settings=settings)
        async with chatting(agent, sqlite) as chat:
            turn = await chat.start("1")
            await turn.approve((await turn.pending())[0].id)
            events = [event async for event in turn.events()]
        async with chatting(agent, sqlite) as chat:
            await chat.send("2")
    assert [event.text for event in events if isinstance(event, ReasoningEvent)] == ["Hm."]
    for request in server.requests[1:]:
        [sealed] = [item for item in request.body["input"] if item.get("type") == "reasoning"]
        assert sealed["encrypted_content"]


@pytest.mark.parametrize("by_name", [True, False])
async def test_an_agent_that_is_a_tool_takes_a_slot_is_counted_and_shows_nothing(by_name):
    def script(prompt):
        running.append(chat._parts.services.pool.slots.statistics().running)
        return [call("helper", input="Help"), "word " * 100, "Done."][len(running) - 1]

    running = []
    async with serving(script) as (_, model):
        provider = OpenAIProvider(openai_client=model._client, use_responses=False)
        model = "scripted" if by_name else model
        agent = Agent("a", model=model, tools=[Agent("b", model=model).as_tool("helper", "Ask.")])
        config, limits = RunConfig(model_provider=provider), Limits(max_concurrency=1)
        async with chatting(agent, limits=limits, run_config=config) as chat:
            reply = await chat.send("Go")
    assert (reply.text, running) == ("Done.", [1, 1, 1])
    assert 100 < reply.usage.output_tokens < 115


async def test_agents_nested_twice_keep_their_own_models_and_are_counted():
    script = [call("b", input="1"), call("c", input="2"), "word " * 100, "b", "a"]
    async with serving(script) as (server, model):
        tools = []
        for name in "cba":
            agent = Agent(name, model=type(model)(name, model._client), tools=tools)
            tools = [agent.as_tool(name, "Ask.")]
        async with chatting(agent) as chat:
            assert 100 < (await chat.send("Go")).usage.output_tokens < 125
    assert [request.body["model"] for request in server.requests] == list("abcba")


async def test_an_approval_inside_an_agent_that_is_a_tool_is_refused_with_its_cause():
    async with serving([call("billing", input="Go"), REFUND]) as (_, model):
        desk = Desk(model, needs_approval=True)
        agent = Agent("a", model=model, tools=[desk.billing.as_tool("billing", "Ask.")])
        async with chatting(agent) as chat:
            with pytest.raises(InvalidInputError, match="pass needs_approval to as_tool"):
                await chat.send("Go")
    assert desk.refunds == []


COUNTER = """
from itertools import count
from mcp.server import MCPServer
server, numbers = MCPServer("counter"), count(1)
server.tool(name="count")(lambda: f"Call {next(numbers)}.")
server.run()
"""


@pytest.mark.slow
async def test_a_retry_does_not_call_the_agents_own_mcp_server_again():
    params = {"command": sys.executable, "args": ["-c", COUNTER]}
    async with (
        MCPServerStdio(params, client_session_timeout_seconds=None) as mcp,
        serving([call("count"), HttpError(500), "Done."]) as (server, model),
        chatting(Agent("a", model=model, mcp_servers=[mcp])) as chat,
    ):
        with pytest.raises(ModelError):
            await chat.send("Go", request_id="r")
        await chat.send("Go", request_id="r")
        assert (await mcp.call_tool("count", {})).content[0].text == "Call 2."
    assert texts(server.prompts[-1])[-1] == "Call 1."


async def test_files_reach_the_model_in_retries_and_later_turns_and_are_not_kept_as_state():
    @function_tool
    async def receipt() -> ToolOutputFileContent:
        data = f"data:application/pdf;base64,{b64encode(PDF + b'2').decode()}"
        return ToolOutputFileContent(file_data=data, filename="r.pdf")

    storage, script = MemoryStorage(), [call("receipt"), HttpError(500), "One.", "Two."]
    options = {"attachments": [Attachment(PDF, "application/pdf")], "request_id": "r"}
    async with (
        serving(script, OpenAIResponsesModel) as (server, model),
        chatting(Agent("a", model=model, tools=[receipt]), storage) as chat,
    ):
        with pytest.raises(ModelError):
            await chat.send("Read it.", **options)
        await chat.send("Read it.", **options)
        await chat.send("Again.")
    for prompt in server.prompts[1:]:
        assert sorted(prompt.attachments.values()) == [PDF, PDF + b"2"]
    assert (await dump(storage)).count(b"JVBERi") == 2


async def test_the_users_hooks_are_called():
    class Hooks(RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            heard.append(to_agent.name)

        async def on_tool_end(self, context, agent, tool, result):
            heard.append(result)

    heard = []
    async with (
        serving([TO_BILLING, REFUND, "Done."]) as (_, model),
        chatting(Desk(model).triage, hooks=Hooks()) as chat,
    ):
        await chat.send("Go")
    assert heard == ["billing", "Refunded."]


@pytest.mark.parametrize(
    ("step", "kind", "throttled"),
    [
        (HttpError(429, headers={"Retry-After": "7"}), "rate_limit", 1),
        (HttpError(429, '{"error": {"code": "insufficient_quota"}}'), "quota", 0),
        (HttpError(400, '{"error": {"code": "context_length_exceeded"}}'), "context_length", 0),
        (["So far", Cut()], "unavailable", 0),
        (["So far", HttpError(500)], "unavailable", 0),
    ],
)
async def test_a_failed_request_is_our_error_and_a_429_pauses_the_model(step, kind, throttled):
    async with serving([step]) as (_, model), chatting(Agent("a", model=model)) as chat:
        with pytest.raises(ModelError) as caught:
            await chat.send("Go")
        statistics = chat._parts.services.pool.slots.statistics()
    assert (caught.value.kind, statistics.throttled, statistics.running) == (kind, throttled, 0)


async def test_a_model_that_stalls_past_its_timeout_frees_its_slot():
    async with serving([anyio.Event()]) as (_, model):
        agent = Agent("a", model=model, model_settings=ModelSettings(timeout=0.05))
        async with chatting(agent) as chat:
            with pytest.raises(ModelError, match="timed out"):
                await chat.send("Go")
            assert chat._parts.services.pool.slots.statistics().running == 0


def test_bad_options_are_named():
    with pytest.raises(InvalidInputError, match=r"Pass an agents\.Agent"):
        OpenAIAgents("agent")
    for name in ("run_config", "hooks", "max_turns"):
        with pytest.raises(InvalidInputError, match=f"{name} must be"):
            OpenAIAgents(Agent("a"), **{name: "x"})
    with pytest.raises(InvalidInputError, match="LocalShellTool cannot be recorded"):
        OpenAIAgents(Agent("a", handoffs=[Agent("b", tools=[LocalShellTool(str)])]))


async def test_turns_that_are_rebuilt_from_the_transcript_suit_a_strict_responses_server():
    earlier = ["One?", "One.", "Two?", "Two."]
    async with (
        ScriptedServer(strict=True) as server,
        open_model(server.base_url, OpenAIResponsesModel) as model,
        chatting(Agent("Shop", model=model)) as chat,
    ):
        roles = ["user", "assistant"] * 2
        await chat.append([{"role": r, "content": t} for r, t in zip(roles, earlier, strict=True)])
        await chat.send("Three?")
    assert texts(server.prompts[0]) == [*earlier, "Three?"]
    assert not any("id" in item for item in server.requests[0].body["input"])
