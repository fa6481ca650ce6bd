import json
import threading
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from runtime import (
    Agent,
    ConflictError,
    InvalidInputError,
    Limits,
    ModelError,
    OpenAIChat,
    SlidingWindow,
    Tool,
    ToolContext,
    ToolError,
    ToolResultEvent,
    Usage,
    open_runtime,
)
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.base import LastingStorageError
from runtime.storage.writes import AddStep
from runtime.testing import ScriptedModel, ScriptedServer, Thought, prompt_faults
from runtime.values.messages import NO_REPLY
from tests.kit import FlakyStorage, call, session, statuses, texts

pytestmark = pytest.mark.anyio


class Address(BaseModel):
    city: str


def ship(
    ctx: ToolContext,
    to: Address,
    schema: Annotated[int, Field(gt=0)],
    speed: Literal["slow", "fast"] = "slow",
    secret: str = "",
):
    """Ship an order.

    Args:
        to: Where it goes.
    """
    return {"city": to.city, "speed": speed, "thread": threading.current_thread().name}


async def double(n: int) -> int:
    return 2 * n


def countdown():
    yield 1


async def results(tool, *calls, **options):
    """Run one round, and return what the model was then told."""
    model = ScriptedModel([list(calls), "done"])
    async with open_runtime(Agent(model, tools=[tool], **options), storage="memory://") as rt:
        assert (await session(rt).send("q")).text == "done"
    return model.prompts[1].messages[2:]


async def test_the_schema_comes_from_the_signature_and_docstring_and_hides_the_rest():
    model = ScriptedModel([call("ship", to={"city": "Oslo"}, schema=1), "done"])
    agent = Agent(model, tools=[partial(ship, secret="s3cret")])
    async with open_runtime(agent, storage="memory://") as rt:
        await session(rt).send("q", context="private")
    (spec,) = model.prompts[0].tools
    assert (spec.name, spec.description) == ("ship", "Ship an order.")
    assert list(spec.parameters["properties"]) == ["to", "schema", "speed"]
    assert spec.parameters["required"] == ["to", "schema"]
    assert spec.parameters["properties"]["to"]["description"] == "Where it goes."
    result = json.loads(model.prompts[1].messages[-1].text)
    assert (result["city"], result["speed"]) == ("Oslo", "slow")
    assert result["thread"] != threading.current_thread().name
    assert not any(word in model.calls[1].text for word in ("s3cret", "private"))


async def test_a_turn_with_tools_is_streamed_stored_and_totalled(storage):
    script = [[Thought("hm"), "Let me see.", call("double", n=21)], "It is 42.", "ok"]
    async with ScriptedServer(script, strict=True) as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url), tools=[double])
        async with open_runtime(agent, storage=storage) as rt:
            turn = await session(rt).start("q")
            live = [event async for event in turn]
            stored = [event async for event in await session(rt).turn(1)]
            for index, event in enumerate(stored[:-1]):
                resumed = await anext((await session(rt).turn(1)).events(event.position))
                assert resumed == stored[index + 1]
            history = await session(rt).history()
            reply, other = await turn.result(), await session(rt, user="u2").send("q")
            assert await rt.usage("acme", "u1") == reply.usage
            assert await rt.usage("acme") == reply.usage + other.usage
            assert await rt.usage("acm") == Usage()
    kinds = [type(event).__name__.removesuffix("Event") for event in stored]
    assert kinds == ["Reasoning", "Text", "ToolCall", "ToolResult", "Text", "End"]
    assert live[:4] == stored[:4]
    assert texts(history) == ["q", "Let me see.", "42", "It is 42."]
    assert history[1].tool_calls[0].id == history[2].tool_call_id
    assert (reply.text, reply.usage) == ("It is 42.", Usage(1 + 5, 4 + 3))


async def test_whatever_goes_wrong_becomes_an_error_result_without_details(caplog):
    async def tool(how: str):
        if how == "told":
            raise ToolError("Order 7 is unknown.")
        if how == "exit":
            raise SystemExit
        return object() if how == "unserializable" else {}["password=hunter2"]

    ways = ("told", "crash", "exit", "unserializable")
    told = await results(
        tool,
        *(call("tool", how, how=how) for how in ways),
        call("missing"),
        call("tool", "wrong", how=1, ctx="mine"),
        call("tool", "half", '{"how": "to'),
    )
    assert all(message.is_error for message in told)
    assert told[0].text == "Order 7 is unknown."
    assert "hunter2" not in repr(told)
    assert "hunter2" in caplog.text
    assert "The tools are: tool" in told[4].text
    assert "how: Input should be a valid string" in told[5].text
    assert "Invalid JSON" in told[6].text


async def test_a_result_is_capped_and_never_blank():
    tool = Tool(lambda n: "x" * n, name="fill", max_result_chars=5)
    told = await results(tool, call("fill", "a", n=8), call("fill", "b", n=0))
    assert texts(told) == ["xxxxx\n[3 more characters were cut off.]", "(no output)"]


async def test_a_rounds_calls_run_at_once_up_to_the_bound_and_hold_no_model_slot():
    running, go = [], anyio.Event()

    async def wait(n: int):
        running.append(n)
        await go.wait()

    model = ScriptedModel([[call("wait", f"c{n}", n=n) for n in range(5)], "other", "done"])
    agent = Agent(model, tools=[wait], max_parallel_tools=3)
    async with open_runtime(agent, storage="memory://", limits=Limits(max_concurrency=1)) as rt:
        turn = await session(rt).start("q")
        await anyio.wait_all_tasks_blocked()
        assert sorted(running) == [0, 1, 2]
        await session(rt, "other").send("q")
        go.set()
        await turn.result()
    assert [each.tool_call_id for each in model.prompts[2].messages[2:]] == [
        f"c{n}" for n in range(5)
    ]


async def test_the_rounds_are_limited_and_their_side_effects_remembered():
    model = ScriptedModel([*[call("double", n=1)] * 8, "ok"])
    agent = Agent(model, tools=[double], max_tool_rounds=7, memory=SlidingWindow(3))
    async with open_runtime(agent, storage="memory://") as rt:
        with pytest.raises(ModelError, match="max_tool_rounds"):
            await session(rt).send("q")
        await session(rt).send("next", agent=Agent(model))
    assert [len(prompt.messages) for prompt in model.prompts[-2:]] == [15, 17]


async def test_sessions_that_share_an_agent_each_see_only_their_own_context():
    arrived = {"ann": anyio.Event(), "bob": anyio.Event()}

    async def who(ctx: ToolContext):
        arrived[ctx.key.user].set()
        for event in arrived.values():
            await event.wait()
        return f"{ctx.key.user} {ctx.context} {ctx.call_id}"

    def script(prompt):
        last = prompt.messages[-1]
        return last.text if last.role == "tool" else call("who", f"id-{last.text}")

    async with open_runtime(Agent(ScriptedModel(script), tools=[who]), storage="memory://") as rt:
        turns = [await session(rt, user=u).start(u, context=u.upper()) for u in arrived]
        replies = [await turn.result() for turn in turns]
    assert texts(replies) == ["ann ANN id-ann", "bob BOB id-bob"]


@pytest.mark.parametrize("finished", [0, 1, 2])
async def test_a_cancel_in_a_round_keeps_finished_results_and_a_valid_history(storage, finished):
    async def step(n: int):
        if n >= finished:
            await anyio.sleep_forever()
        return f"done {n}"

    round_ = ["Wait.", call("step", "a", n=0), call("step", "b", n=1)]
    model = ScriptedModel(
        lambda prompt: {"q": round_, "next": "ok"}.get(prompt.messages[-1].text, [anyio.Event()])
    )
    async with open_runtime(Agent(model, tools=[step]), storage=storage) as rt:
        async with session(rt).stream("q") as turn:
            events = turn.events()
            for _ in range(3 + finished):
                last = await anext(events)
            assert isinstance(last, ToolResultEvent) == bool(finished)
        await session(rt).send("next")
    expected = [f"done {n}" if n < finished else UNKNOWN_OUTCOME for n in range(2)]
    assert texts(model.prompts[-1]) == ["q", "Wait.", *expected, NO_REPLY.text, "next"]
    assert prompt_faults(model.prompts[-1]) == []


async def test_a_tool_does_not_start_before_its_call_is_committed():
    ran, go = [], anyio.Event()

    async def pay():
        ran.append(True)

    storage, model = FlakyStorage(), ScriptedModel([[go, "Paying.", call("pay")]])
    async with open_runtime(Agent(model, tools=[pay]), storage=storage) as rt:
        async with session(rt).stream("q"):
            storage.hold = anyio.Event()
            go.set()
            await storage.holding.wait()
            await anyio.wait_all_tasks_blocked()
            storage.hold.set()
        assert texts(await session(rt).history()) == ["q", "Paying."]
    assert not ran


async def test_a_step_that_landed_despite_an_error_is_in_the_next_prompt():
    storage, model = FlakyStorage(), ScriptedModel([call("double", n=1), "ok"])
    storage.lose_answer = lambda writes: isinstance(writes[0], AddStep)
    storage.lost_as = LastingStorageError
    async with open_runtime(Agent(model, tools=[double]), storage=storage) as rt:
        assert [event async for event in await session(rt).start("q")][-1].status == "failed"
        await session(rt).send("next")
    assert texts(model.prompts[1]) == ["q", "", UNKNOWN_OUTCOME, NO_REPLY.text, "next"]


async def test_a_refused_turn_leaves_only_the_names_of_its_tools():
    model = ScriptedModel([call("double", n=666), ModelError("no", kind="bad_request"), "ok"])
    async with open_runtime(Agent(model, tools=[double]), storage="memory://") as rt:
        with pytest.raises(ModelError):
            await session(rt).send("poison")
        await session(rt).send("next")
    sent = repr(model.prompts[-1].messages)
    assert "double" in sent
    assert not any(word in sent for word in ("poison", "666", "1332"))


@pytest.mark.parametrize("how", ["send", "result", "thread", "cycle"])
async def test_a_tool_that_waits_for_its_own_session_gets_an_error(how):
    def from_thread():
        with pytest.raises(ConflictError, match="own session"):
            rt.portal.call(session(rt).send, "inner")
        return "refused"

    async def on_loop(ctx: ToolContext):
        if how == "cycle" and ctx.key.conversation == "chat":
            return (await session(rt, "other").send("q")).text
        waiting = (await session(rt).start("inner")).result if how == "result" else None
        with pytest.raises(ConflictError, match="own session"):
            await (waiting() if waiting else session(rt).send("inner"))
        return "refused"

    def script(prompt):
        return call("tool") if prompt.messages[-1].text == "q" else prompt.messages[-1].text

    tool = Tool(from_thread if how == "thread" else on_loop, name="tool")
    async with open_runtime(Agent(ScriptedModel(script), tools=[tool]), storage="memory://") as rt:
        assert (await session(rt).send("q")).text == "refused"
        assert (await statuses(session(rt)))[0] == "completed"


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([lambda: 1], "cannot name a tool"),
        ([double, double], "Two tools"),
        ([print], "by name|cannot be a tool"),
        ([Path.exists], "no object"),
        ([countdown], "generator"),
        (["double"], "must be a function"),
        (double, "must be a list"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_at_once(tools, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Agent(ScriptedModel(), tools=tools)


async def test_only_the_annotations_that_the_model_fills_are_resolved():
    def count(to: "Address", db: "Unknown") -> "Unknown":  # noqa: F821
        return f"{to.city} {db}"

    assert texts(await results(partial(count, db=7), call("count", to={"city": "Oslo"}))) == [
        "Oslo 7"
    ]
