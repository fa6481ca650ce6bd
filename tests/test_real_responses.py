"""Against the /v1/responses of llama.cpp, with SmolLM2-135M. These prove the path only."""

import os

import pytest

from runtime import Agent, OpenAIResponses, open_runtime
from runtime.model import LlmCall, Prompt, PromptMessage, Role
from runtime.models import HttpConnections
from tests.kit import session
from tests.models.peers import PROMPT, Canned, Collector, ask
from tests.models.responses.test_reader import CALL, OPEN, end, message
from tests.test_real_model import weather_examples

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
    options = {"temperature": 0, "max_tokens": 64, "first_token_timeout": 600, **options}
    return OpenAIResponses("smollm2", base_url=URL, **options)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_tool_is_called_and_answered(stream):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "snowy"

    agent = Agent(model(extra_body={"stream": stream}), tools=[get_weather])
    async with open_runtime(agent, storage="memory://") as rt:
        await session(rt).append(weather_examples())
        reply = await session(rt).send("What is the weather in Berlin?")
    print(f"Called with {asked}: {reply}")
    assert asked == ["Berlin"]
    assert "snow" in reply.text
    assert reply.finish_reason == "stop"
    assert reply.usage.input_tokens > reply.usage.output_tokens > 0


async def test_a_reply_that_the_cap_cut_says_so():
    agent = Agent(model(max_tokens=3, reasoning_effort="low"), system="You tell stories.")
    async with open_runtime(agent, storage="memory://") as rt:
        reply = await session(rt).send("Tell me a long story.")
    assert (reply.finish_reason, reply.usage.output_tokens) == ("length", 3)


async def test_open_reasoning_and_items_with_ids_and_phases_are_taken_back():
    # This model does not reason, so the reply to send back is canned.
    real = model(max_tokens=4)
    output = end(OPEN, message("Looking.", phase="commentary"), CALL)
    reply = (await ask(Canned([output]), real)).message
    result = PromptMessage(Role.TOOL, "Sunny", tool_call_id="c")
    request = real.render(Prompt((*PROMPT.messages, reply, result)))
    assert all(f'"id":"{id_}"' in request for id_ in ("rs", "msg", "fc"))
    async with HttpConnections() as connections:
        completion = await real.run(LlmCall("s", request), connections, Collector())
    assert completion.usage.output_tokens > 0
