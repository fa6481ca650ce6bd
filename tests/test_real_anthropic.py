"""Against the /v1/messages of llama.cpp, with SmolLM2-135M. These prove the path only."""

import os

import pytest

from runtime import Agent, AnthropicMessages, open_runtime
from runtime.model import LlmCall, Prompt, PromptMessage, Role, ToolCall
from runtime.models import HttpConnections
from tests.kit import session
from tests.models.peers import Collector

URL = os.environ.get("REAL_MODEL_URL")
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not URL, reason="REAL_MODEL_URL names no model server"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def model(**options):
    options = {"temperature": 0, "max_tokens": 12, "first_token_timeout": 600, **options}
    return AnthropicMessages("smollm2", base_url=URL, **options)


async def complete(model, *messages):
    sink = Collector()
    async with HttpConnections() as connections:
        call = LlmCall("s", model.render(Prompt(messages)))
        completion = await model.run(call, connections, sink)
    print(f"{sink.pieces} {completion.finish_reason} {completion.usage}")
    return completion, sink.pieces


async def test_a_session_recalls_a_name():
    async with open_runtime(Agent(model()), storage="memory://") as rt:
        await session(rt).send("My name is Alice.")
        reply = await session(rt).send("What is my name?")
    print(reply)
    assert "Alice" in reply.text
    assert reply.usage.input_tokens > 0


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reply_comes_in_pieces_or_whole(stream):
    question = PromptMessage(Role.USER, "What is the capital of France?")
    completion, pieces = await complete(model(extra_body={"stream": stream}), question)
    assert "Paris" in completion.message.text
    assert (len(pieces) > 1) == stream


async def test_another_providers_tool_round_is_accepted():
    completion, _ = await complete(
        model(),
        PromptMessage(Role.USER, "How is the weather?"),
        PromptMessage(Role.ASSISTANT, "", (ToolCall("functions.weather:0", "weather", "{"),)),
        PromptMessage(Role.TOOL, "Sunny", tool_call_id="functions.weather:0"),
    )
    assert completion.usage.output_tokens > 0
