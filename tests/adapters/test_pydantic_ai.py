"""What only Pydantic AI has. The shared promises are in test_every_adapter.py."""

from contextlib import asynccontextmanager

import anyio
import pytest
from anthropic import AsyncAnthropic
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    ModelRetry,
    RunContext,
)
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from runtime import Attachment, InvalidInputError, ModelError, ReasoningEvent, open_runtime
from runtime.adapters import PydanticAI
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import HttpError, ScriptedServer, Thought
from tests.adapters.kits.pydantic_ai import open_model
from tests.kit import call, first_piece, session, texts
from tests.transfer.kit import dump

pytestmark = pytest.mark.anyio

PDF = b"%PDF-1.4 a receipt"


@asynccontextmanager
async def running(script, kind=OpenAIChatModel, storage="memory://", name="scripted", **settings):
    async with (
        ScriptedServer(script) as server,
        open_model(server.base_url, kind, name) as m,
    ):
        agent = Agent(m, **settings)
        async with open_runtime(PydanticAI(agent), storage=storage) as rt:
            yield server, agent, session(rt)


async def test_a_tool_can_ask_for_approval_or_an_answer_and_its_sibling_runs_once():
    ran = []

    def look(ctx: RunContext[str]) -> str:
        ran.append(ctx.deps)
        return "seen"

    def pay(ctx: RunContext[str]) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        ran.append("pay")
        return "paid"

    def pick() -> str:
        raise CallDeferred

    script = [[call("look", "a"), call("pay", "b"), call("pick", "c")], "Done."]
    async with running(script, tools=[look, pay, pick]) as (server, _, chat):
        turn = await chat.start("Go", context="deps")
        approval, answer = await turn.pending()
        await turn.approve(approval.id)
        await turn.answer(answer.id, "Monday", context="deps")
        assert (await turn.result()).text == "Done."
    assert ran == ["deps", "pay"]
    assert sorted(texts(server.prompts[1])[2:]) == ["Monday", "paid", "seen"]


async def test_calls_that_are_refused_or_crash_get_results_and_no_secret_is_stored():
    def picky(number: int) -> str:
        raise ModelRetry("Try another.") if number else OSError("hunter2")

    script = [
        [call("picky", "a", number="x"), call("picky", "b", number=1), call("nothing", "c")],
        call("picky", "d", number=0),
    ]
    async with running(script, tools=[picky], retries=5) as (_, _, chat):
        with pytest.raises(OSError, match="hunter2"):
            await chat.send("Go")
        history = await chat.history()
    results = {each.tool_call_id: each.text for each in history if each.is_error}
    assert sorted(results) == ["a", "b", "c", "d"]
    assert "Try another." in results["b"]
    assert "hunter2" not in repr(history)


class Ticket(BaseModel):
    urgent: bool


async def test_the_agents_output_type_or_the_turns_is_the_replys():
    script = [call("final_result", urgent=True), call("final_result", "c2", response=[1])]
    async with running(script, output_type=Ticket) as (_, _, chat):
        assert (await chat.send("Sort")).output == Ticket(urgent=True)
        assert (await chat.send("Count", output=list[int])).output == [1]
        assert texts(await chat.history()) == ["Sort", '{"urgent":true}', "Count", "[1]"]


async def test_an_answer_that_a_validator_refused_is_not_the_reply():
    async with running(["Bad.", "Good."]) as (_, agent, chat):

        @agent.output_validator
        def check(text: str) -> str:
            if text == "Bad.":
                raise ModelRetry("Again.")
            return text

        assert (await chat.send("Go")).text == "Good."


async def test_reasoning_is_streamed_and_goes_back_as_the_provider_gave_it(sqlite):
    script = [[Thought("Hm."), "One."], "Two."]
    async with running(script[:1], OpenAIResponsesModel, sqlite, "gpt-6-sol") as (_, _, chat):
        events = [event async for event in (await chat.start("1")).events()]
    assert [event.text for event in events if isinstance(event, ReasoningEvent)] == ["Hm."]
    async with running(script[1:], OpenAIResponsesModel, sqlite, "gpt-6-sol") as (server, _, chat):
        await chat.send("2")
    [sealed] = [item for item in server.requests[0].body["input"] if "encrypted_content" in item]
    assert sealed["encrypted_content"]


async def test_a_system_prompt_is_sent_once_in_every_turn():
    async with running(None, system_prompt="Be brief.") as (server, _, chat):
        for text in "123":
            await chat.send(text)
    assert [texts(prompt).count("Be brief.") for prompt in server.prompts] == [1, 1, 1]


async def test_the_usage_of_an_agent_that_a_tool_runs_is_counted():
    async def delegate(ctx: RunContext[None]) -> str:
        return (await Agent(ctx.model).run("Help", usage=ctx.usage)).output

    script = [call("delegate"), "word " * 100, "Done."]
    async with running(script, tools=[delegate]) as (_, _, chat):
        assert 100 < (await chat.send("Go")).usage.output_tokens < 110


async def test_files_reach_the_model_in_later_turns_and_are_not_kept_as_state():
    def receipt() -> BinaryContent:
        return BinaryContent(PDF + b"2", media_type="application/pdf")

    storage = MemoryStorage()
    script = [call("receipt"), "One.", "Two."]
    async with running(script, storage=storage, tools=[receipt]) as (server, _, chat):
        await chat.send("Read it.", attachments=[Attachment(PDF, "application/pdf")])
        await chat.send("Again.")
    assert sorted(server.prompts[-1].attachments.values()) == [PDF, PDF + b"2"]
    assert (await dump(storage)).count(b"JVBERi") == 2


async def test_a_429_is_our_error_and_pauses_the_model():
    async with running([HttpError(429, headers={"Retry-After": "7"})]) as (_, _, chat):
        with pytest.raises(ModelError) as caught:
            await chat.send("Go")
        assert chat._parts.services.pool.slots.statistics().throttled == 1
    assert (caught.value.kind, caught.value.retry_after) == ("rate_limit", 7)


def test_bad_options_are_named():
    with pytest.raises(InvalidInputError, match=r"Pass a pydantic_ai\.Agent"):
        PydanticAI("agent")
    with pytest.raises(InvalidInputError, match="list of the names"):
        PydanticAI(Agent(), repeatable="refund")
    with pytest.raises(TypeError, match="no option 'tools'"):
        PydanticAI(Agent(), tools=[])


async def test_the_usage_at_a_streams_start_is_not_taken_for_that_of_a_cancelled_call():
    async with (
        ScriptedServer([["x" * 900, anyio.Event()]]) as server,
        AsyncAnthropic(base_url=server.base_url.removesuffix("/v1"), api_key="k") as client,
    ):
        model = AnthropicModel("scripted", provider=AnthropicProvider(anthropic_client=client))
        async with open_runtime(PydanticAI(Agent(model)), storage="memory://") as rt:
            turn = await session(rt).start("Go")
            await first_piece(turn)
            await turn.cancel()
            [row] = await rt.charges("acme")
    assert (row.calls, row.usage.output_tokens, row.estimated) == (1, 200, row.usage)
