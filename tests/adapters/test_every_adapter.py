"""What every adapter promises, on the real framework and a scripted server."""

import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
import trio

from runtime import (
    Agent,
    InvalidInputError,
    Limits,
    ModelError,
    OpenAIChat,
    Quota,
    QuotaExceededError,
    SlidingWindow,
    TenantLimit,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    TurnCancelledError,
    Usage,
    open_runtime,
)
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import HttpError, ScriptedServer
from tests.adapters.kits import SYSTEM
from tests.kit import call, first_piece, session, texts
from tests.metering.test_observers import Recorder
from tests.transfer.kit import dump

pytestmark = pytest.mark.anyio

REFUND = call("refund", order=42)


class Shop:
    def __init__(self):
        self.refunds = []
        self.has_started = anyio.Event()
        self.hangs = False

        async def refund(order: int) -> str:
            """Refund an order."""
            self.refunds.append(order)
            self.has_started.set()
            if self.hangs:
                await anyio.sleep_forever()
            return f"Refunded {order}."

        self.refund = refund


@pytest.fixture
def serving(adapted):
    @asynccontextmanager
    async def serving(script=None, strict=True, **options):
        async with (
            ScriptedServer(script, strict=strict) as server,
            adapted(server.base_url, **options) as adapter,
        ):
            yield server, adapter

    return serving


def said(prompt):
    return [message.text for message in prompt.messages if message.role != "system"]


async def test_text_tool_events_and_usage_come_through(serving):
    shop, script = Shop(), [["Looking. ", REFUND], "It is done."]
    # A framework may send the turn's instructions as a second system message.
    async with (
        serving(script, strict=False, tools=[shop.refund]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        turn = await session(rt).start("Refund 42.", instructions="Be kind.")
        events = [event async for event in turn.events()]
        reply, history = await turn.result(), await session(rt).history()
    assert "".join(e.text for e in events if isinstance(e, TextEvent)) == "Looking. It is done."
    assert [e.call.name for e in events if isinstance(e, ToolCallEvent)] == ["refund"]
    assert [e.text for e in events if isinstance(e, ToolResultEvent)] == ["Refunded 42."]
    assert texts(history) == ["Refund 42.", "Looking. ", "Refunded 42.", "It is done."]
    assert reply.text == "It is done."
    assert reply.usage.input_tokens > reply.usage.output_tokens > 0
    assert all(each in str(server.requests[1].body) for each in (SYSTEM, "Be kind."))


async def test_observers_hear_of_each_model_call_and_tool_call(serving):
    heard = Recorder()
    async with (
        serving([REFUND, "It is done."], tools=[Shop().refund]) as (_, adapter),
        open_runtime(adapter, storage="memory://", observers=[heard]) as rt,
    ):
        reply = await session(rt).send("Refund 42.")
    ended = [(each.kind, end.status) for each, end in heard.calls]
    assert ended == [(kind, "completed") for kind in ("model", "tool", "model")]
    assert sum(end.usage.output_tokens for _, end in heard.calls) == reply.usage.output_tokens


async def test_unanswered_questions_reach_a_strict_server_as_one_message(serving):
    async with (
        serving(["Five.", "Noted."]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        chat = session(rt)
        await chat.start("For four.", on_busy="merge", quiet=60)
        await chat.send("No, five.", on_busy="merge")
        await chat.send("Thanks.")
    assert said(server.prompts[0]) == ["For four.\n\nNo, five."]
    assert said(server.prompts[1]) == ["For four.\n\nNo, five.", "Five.", "Thanks."]


async def test_twenty_sends_at_once_run_in_order(serving):
    async with (
        serving(memory=SlidingWindow(4)) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(session(rt).send, f"q{number}")
        history = texts(await session(rt).history())
    assert history == [text for n in range(20) for text in (f"q{n}", f"You said: q{n}")]
    for number, prompt in enumerate(server.prompts[1:], 1):
        assert said(prompt)[-3:] == history[2 * number - 2 : 2 * number + 1]
    assert len(said(server.prompts[-1])) <= 5
    assert SYSTEM in str(server.requests[-1].body)


async def test_a_retry_after_a_restart_does_not_run_a_finished_tool_again(serving, sqlite):
    shop = Shop()
    async with serving([REFUND, HttpError(500)], tools=[shop.refund]) as (_, adapter):
        async with open_runtime(adapter, storage=sqlite) as rt:
            with pytest.raises(ModelError) as caught:
                await session(rt).send("Refund 42.", request_id="r")
        assert caught.value.kind == "unavailable"
    async with (
        serving(["Done."], tools=[shop.refund]) as (server, adapter),
        open_runtime(adapter, storage=sqlite) as rt,
    ):
        assert (await session(rt).send("Refund 42.", request_id="r")).text == "Done."
    assert shop.refunds == [42]
    assert said(server.prompts[0]) == ["Refund 42.", "", "Refunded 42."]


@pytest.mark.parametrize("repeatable", [[], ["refund"]])
async def test_a_tool_that_was_cut_short_runs_again_only_if_it_is_repeatable(serving, repeatable):
    shop, storage = Shop(), MemoryStorage()
    shop.hangs = True
    options = {"tools": [shop.refund], "repeatable": repeatable}
    async with serving([REFUND, "Done."], **options) as (server, adapter):
        limits = Limits(shutdown_grace=0)
        async with open_runtime(adapter, storage=storage, resume=True, limits=limits) as rt:
            await session(rt).start("Refund 42.")
            await shop.has_started.wait()
        shop.hangs = False
        async with open_runtime(adapter, storage=storage, resume=True) as rt:
            assert (await (await session(rt).turn(1)).result()).text == "Done."
    assert shop.refunds == [42] * (1 + len(repeatable))
    assert ("Refunded 42." if repeatable else UNKNOWN_OUTCOME) in said(server.prompts[1])[-1]


@pytest.mark.parametrize("decision", ["approve", "deny"])
async def test_an_approval_outlives_a_restart(serving, sqlite, decision):
    shop = Shop()
    async with (
        serving([REFUND], needs_approval=[shop.refund]) as (_, adapter),
        open_runtime(adapter, storage=sqlite) as rt,
    ):
        [pending] = await (await session(rt).start("Refund 42.")).pending()
    assert (pending.name, shop.refunds) == ("refund", [])
    async with (
        serving(["Done.", "Bye."], needs_approval=[shop.refund]) as (server, adapter),
        open_runtime(adapter, storage=sqlite) as rt,
    ):
        turn = await session(rt).turn(1)
        await getattr(turn, decision)(pending.id)
        assert (await turn.result()).text == "Done."
        await session(rt).send("Thanks.")
        roles = [message.role for message in await session(rt).history()]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert shop.refunds == ([42] if decision == "approve" else [])
    for prompt in server.prompts:
        assert ("Refunded 42." if decision == "approve" else "denied") in said(prompt)[2]


async def test_a_flooding_tenant_does_not_starve_a_quiet_one(serving):
    gate = anyio.Event()
    async with (
        serving(lambda prompt: [gate, "ok"]) as (server, adapter),
        open_runtime(adapter, storage="memory://", limits=Limits(max_concurrency=1)) as rt,
    ):
        turns = [await session(rt, str(n), "flood").start("flood") for n in range(10)]
        await until(lambda: rt.statistics().pool.waiting == 9)
        turns.append(await session(rt, tenant="quiet").start("quiet"))
        await until(lambda: rt.statistics().pool.waiting == 10)
        gate.set()
        for turn in turns:
            await turn.result()
    assert [said(prompt)[-1] for prompt in server.prompts].index("quiet") <= 2


async def until(condition):
    while not condition():
        await anyio.lowlevel.checkpoint()


async def test_a_running_tool_holds_no_slot_and_a_cancel_leaves_a_valid_history(serving):
    shop = Shop()
    shop.hangs = True
    async with (
        serving([REFUND, "Hello.", "Bye."], tools=[shop.refund]) as (server, adapter),
        open_runtime(adapter, storage="memory://", limits=Limits(max_concurrency=1)) as rt,
    ):
        turn = await session(rt).start("Refund 42.")
        await shop.has_started.wait()
        assert (await session(rt, "other").send("Hi")).text == "Hello."
        await turn.cancel()
        assert (await session(rt).send("Stop.")).text == "Bye."
    assert UNKNOWN_OUTCOME in said(server.prompts[2])[2]


async def test_a_cancel_in_a_stream_frees_the_slot_and_the_connection(serving):
    async with (
        serving([["So far", anyio.Event()]]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        turn = await session(rt).start("Go")
        await first_piece(turn)
        await turn.cancel()
        with pytest.raises(TurnCancelledError):
            await turn.result()
        await server.wait_for_no_streams()
        assert rt.statistics().pool.running == 0
        assert texts(await session(rt).history()) == ["Go", "So far"]


async def test_each_call_is_charged_as_the_server_counted_it(serving):
    script = [["Looking. ", REFUND], "It is done.", HttpError(500)]
    async with (
        serving(script, tools=[Shop().refund]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        await session(rt).send("Refund 42.")
        with pytest.raises(ModelError):
            await session(rt).send("Again.")
        [row] = await rt.charges("acme", by=["model", "purpose"])
    asked = sum(len(each.text.split()) for p in server.prompts[:2] for each in p.messages)
    assert (row.model, row.purpose, row.calls) == ("scripted", "turn", 3)
    assert (row.usage.input_tokens, row.usage.output_tokens, row.estimated) == (asked, 4, Usage())


async def test_a_cancelled_call_is_estimated_as_an_agents_would_be(serving):
    async with (
        serving(lambda _: ["x" * 90, anyio.Event()]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        plain = Agent(OpenAIChat("m", base_url=server.base_url, api_key="k"))
        for tenant, agent in (("adapted", None), ("plain", plain)):
            turn = await session(rt, tenant=tenant).start("word " * 200, agent=agent)
            await first_piece(turn)
            await turn.cancel()
        adapted, own = await rt.charges()
    assert (adapted.calls, adapted.usage, adapted.estimated) == (1, own.usage, own.usage)


async def test_a_turn_that_uses_up_its_quota_stops_before_its_next_call(serving):
    limits = Limits(default_tenant=TenantLimit(quota=Quota(tokens=1, per="month")))
    async with (
        serving([REFUND, "Done."], tools=[Shop().refund]) as (server, adapter),
        open_runtime(adapter, storage="memory://", limits=limits) as rt,
    ):
        with pytest.raises(QuotaExceededError):
            await session(rt).send("Refund 42.")
    assert len(server.requests) == 1


async def test_an_adapter_and_an_agent_take_turns_in_one_session(serving):
    shop = Shop()
    script = [call("refund", "a", order=1), "a1", call("refund", "b", order=2), "a2", "a3", "a4"]
    async with (
        serving(script, tools=[shop.refund]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        plain = Agent(OpenAIChat("m", base_url=server.base_url, api_key="k"), tools=[shop.refund])
        for number, agent in enumerate((plain, None, plain, None), 1):
            await session(rt).send(f"q{number}", agent=agent)
    history = ["q1", "", "Refunded 1.", "a1", "q2", "", "Refunded 2.", "a2", "q3", "a3", "q4"]
    assert (said(server.prompts[-2]), said(server.prompts[-1])) == (history[:-2], history)


async def test_a_turn_that_an_agent_finished_for_the_adapter_is_whole_in_later_prompts(serving):
    async with (
        serving([REFUND, HttpError(500), "a1", "a2"], tools=[Shop().refund]) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        plain = Agent(OpenAIChat("m", base_url=server.base_url, api_key="k"))
        with pytest.raises(ModelError):
            await session(rt).send("q1", request_id="r")
        await session(rt).send("q1", request_id="r", agent=plain)
        await session(rt).send("q2")
    assert said(server.prompts[-1]) == ["q1", "", "Refunded 42.", "a1", "q2"]


async def test_a_sessions_disk_grows_in_step_with_its_turns(serving):
    storage, sizes = MemoryStorage(), []
    async with serving() as (_, adapter), open_runtime(adapter, storage=storage) as rt:
        for _ in range(3):
            for _ in range(4):
                await session(rt).send("word " * 40)
            sizes.append(len(await dump(storage)))
    print(f"{type(adapter).__name__}: {(sizes[2] - sizes[1]) // 4} exported bytes a turn")
    assert sizes[2] - sizes[1] <= (sizes[1] - sizes[0]) * 1.05


@pytest.mark.parametrize("after", [None, "tools", "needs_approval"])
async def test_a_session_that_outgrows_the_models_context_heals(serving, after):
    ran, refused = [], []

    async def look() -> str:
        """Look."""
        ran.append(1)
        return "seen " * 600

    def script(prompt):
        if sum(len(text) for text in texts(prompt)) > 7000:
            refused.append(prompt.messages[-1].role)
            return HttpError(400, {"error": {"message": "Words that nobody has seen."}})
        return call("look") if prompt.messages[-1].text == "Look." else "ok"

    async with (
        serving(script, strict=False, **{after or "tools": [look]}) as (_, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        for _ in range(3):
            await session(rt).send("word " * 400)
        turn = await session(rt).start("Look." if after else "word " * 400)
        for pending in await turn.pending():
            await turn.approve(pending.id)
        assert (await turn.result()).text == "ok"
        for _ in range(3):
            assert (await session(rt).send("More.")).text == "ok"
    assert (refused, ran) == ((["tool"], [1]) if after else (["user"], []))


async def test_a_refusal_that_less_history_does_not_cure_costs_the_session_nothing(serving):
    def script(prompt):
        return HttpError(400) if prompt.messages[-1].text == "Bad." else "ok"

    async with (
        serving(script, strict=False) as (server, adapter),
        open_runtime(adapter, storage="memory://") as rt,
    ):
        for number in range(4):
            await session(rt).send(f"{number} " * 1000)
        with pytest.raises(ModelError, match="model scripted answered with status 400"):
            await session(rt).send("Bad.")
        assert 4 + 1 < len(server.prompts) <= 4 + 5
        await session(rt).send("Good.")
    assert said(server.prompts[-1])[0].startswith("0 ")


async def test_on_trio_the_first_turn_says_that_asyncio_is_needed(adapted):
    async def send(adapter):
        async with open_runtime(adapter, storage="memory://") as rt:
            with pytest.raises(InvalidInputError, match="needs asyncio"):
                await session(rt).send("Hi")

    async with ScriptedServer() as server, adapted(server.base_url) as adapter:
        await anyio.to_thread.run_sync(trio.run, send, adapter)


@pytest.mark.slow
def test_an_adapter_needs_only_its_own_package():
    code = """
import sys
sys.modules.update(dict.fromkeys(["pydantic_ai", "agents", "langgraph", "langchain_core"]))
from runtime.adapters import PydanticAI
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'session-runtime[pydantic-ai]'" in result.stderr.splitlines()[-1]
