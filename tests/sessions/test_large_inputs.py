"""Work is linear in the input, or the input is refused early. Work is counted, never timed."""

import json
import sys
import tracemalloc
from contextlib import contextmanager

import pytest

from runtime import Agent, InvalidInputError, Limits, open_runtime
from runtime.testing import ScriptedModel, ToolCall
from runtime.validation import encode_metadata
from tests.kit import session

pytestmark = pytest.mark.anyio

USER, ASSISTANT = ({"role": role, "content": "word " * 20} for role in ("user", "assistant"))
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "done"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextmanager
def allocations():
    """Add up the large allocations between calls and lines. Repeated copying shows in them."""
    counted = {"bytes": 0, "held": 0}

    def trace(frame, event, argument):
        held, peak = tracemalloc.get_traced_memory()
        if (grown := peak - counted["held"]) > 1000:
            counted["bytes"] += grown
        counted["held"] = held
        tracemalloc.reset_peak()
        return trace if frame.f_globals.get("__name__", "").startswith("runtime.") else None

    before = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        yield counted
    finally:
        sys.settrace(before)
        tracemalloc.stop()


def opened():
    return open_runtime(Agent(ScriptedModel(lambda prompt: "ok")), storage="memory://")


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", [[USER, USER], [ASSISTANT, ASSISTANT], [CALL, RESULT]], ids=["user", "reply", "tool"]
)
async def test_four_times_the_messages_take_about_four_times_the_work(pair):
    async def work(count):
        messages, spent = [USER, *pair * count], {}
        async with opened() as rt:
            chat = session(rt)
            for name, step in {
                "complete": lambda: rt.scope("acme", "u1").complete(messages),
                "append": lambda: chat.append(messages),
                "preview": lambda: chat.preview("Q"),
                "send": lambda: chat.send("Q"),
            }.items():
                with allocations() as counted:
                    await step()
                spent[name] = counted["bytes"]
        return spent

    small, large = await work(100), await work(400)
    for name in small:
        assert large[name] < 6 * small[name] + 100_000, name


async def test_a_list_that_is_checked_on_a_thread_is_completed_whole():
    model = ScriptedModel(["ok"])
    async with open_runtime(Agent(model), storage="memory://") as rt:
        await rt.scope("acme", "u1").complete([USER] * 2001)
    assert model.prompts[0].messages[0].text == "\n\n".join([USER["content"]] * 2001)


@pytest.mark.parametrize("shape", ["text", "list", "keys", "shared"])
async def test_a_huge_value_is_refused_without_being_encoded(shape):
    text = "x" * 2_000_000
    value = {
        "text": {"a": text},
        "list": {"a": [0] * 200_000},
        "keys": dict.fromkeys(map(str, range(2000)), text[:1000]),
        "shared": {"a": [[[text[:100]] * 100] * 100] * 10},
    }[shape]
    call = {"id": "c", "function": {"name": "f", "arguments": value}}
    parts = [{"text": text}, {"text": text}]
    limits = Limits(max_message_bytes=1000)
    async with open_runtime(Agent(ScriptedModel([])), storage="memory://", limits=limits) as rt:
        for step in (
            lambda: session(rt).send("Q", metadata=value),
            lambda: session(rt).append([USER | {"metadata": value}]),
            lambda: session(rt).append([CALL | {"tool_calls": [call]}]),
            lambda: session(rt).append([USER | {"content": parts}]),
        ):
            with allocations() as counted, pytest.raises(InvalidInputError, match="longer than"):
                await step()
            assert counted["bytes"] < 200_000


@pytest.mark.parametrize("value", [[], {}, [[], {}], "", 0, -1, 10**50, True, [0] * 9, {"": 0}])
def test_metadata_that_just_fits_is_taken(value):
    text = json.dumps({"": value}, separators=(",", ":"))
    assert encode_metadata({"": value}, len(text)) == text
    with pytest.raises(InvalidInputError, match="longer than"):
        encode_metadata({"": value}, len(text) - 1)


async def test_thousands_of_wrong_arguments_are_counted_and_not_listed():
    async def tag(names: list[str]):
        """Tag."""

    model = ScriptedModel([ToolCall("c", "tag", json.dumps({"names": [0] * 5000})), "Sorry."])
    async with open_runtime(Agent(model, tools=[tag]), storage="memory://") as rt:
        await session(rt).send("Q")
    assert model.prompts[1].messages[-1].text.endswith("nothing ran: 5000 values are wrong.")
