"""Our requests are valid by the types of the providers' own packages."""

import pytest

from runtime import Agent, AnthropicMessages, OpenAIChat, OpenAIResponses, open_runtime
from runtime.model import Prompt, PromptMessage, Role, ToolCall
from runtime.testing import ScriptedServer, Thought
from tests.kit import session
from tests.models.peers import PROMPT
from tests.models.sdk_types import MODELS, assert_valid, checked_request

pytestmark = pytest.mark.slow

OPTIONS = {
    OpenAIChat: {"reasoning_effort": "low", "seed": 1, "stop": "END", "temperature": 0},
    OpenAIResponses: {"reasoning_effort": "low", "reasoning_summary": "auto", "top_p": 0.5},
    AnthropicMessages: {"thinking": "adaptive", "stop": "END"},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def find(order: int, note: str = "") -> str:
    """Find an order."""
    raise LookupError


@pytest.mark.anyio
@pytest.mark.parametrize("model_class", MODELS)
@pytest.mark.usefixtures("_in_a_worker_too")
async def test_every_request_of_a_conversation_with_tools_is_valid(model_class):
    # OpenAI's Chat has no field for reasoning. Only a server that sent such a field gets it back.
    thought = [] if model_class is OpenAIChat else [Thought("Hm.")]
    calls = [ToolCall("a", "find", '{"order": 1}'), ToolCall("b", "find", "{")]
    script = [[*thought, "Looking.", *calls], [*thought, "Gone."], "Bye."]
    async with ScriptedServer(script, strict=True) as server:
        model = model_class("m", base_url=server.base_url, max_tokens=99, **OPTIONS[model_class])
        agent = Agent(model, system="Be brief.", tools=[find])
        async with open_runtime(agent, storage="memory://") as rt:
            await session(rt).send("Where is it?")
            await session(rt).send("Thanks.")
    assert len(server.requests) == 3
    for request in server.requests:
        assert_valid(model_class, request.body)


@pytest.mark.parametrize("model_class", MODELS)
@pytest.mark.parametrize("stream", [True, False])
def test_another_providers_history_is_valid_at_the_providers_own_address(model_class, stream):
    call = ToolCall("functions.find:0" * 9, "find", "[]")
    messages = (
        PromptMessage(Role.ASSISTANT, "Welcome."),
        PromptMessage(Role.USER, "Hi"),
        PromptMessage(Role.ASSISTANT, "", (call,), reasoning="Hm.", opaque={"author": "other"}),
        PromptMessage(Role.TOOL, "", tool_call_id=call.id, is_error=True),
    )
    host = "api.anthropic.com" if model_class is AnthropicMessages else "api.openai.com"
    options = {"max_tokens": 99, "extra_body": {"stream": stream}}
    model = model_class("m", base_url=f"https://{host}/v1", **options)
    assert checked_request(model, Prompt(messages))["stream"] is stream


@pytest.mark.parametrize("model_class", MODELS)
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda body, said: body.update(colour="red"), "colour: unknown key"),
        (lambda body, said: said.update(colour="red"), "0.colour: unknown key"),
        (lambda body, said: said.pop("content"), "0.content: missing"),
        (lambda body, said: said.update(content=[{"type": "smell"}]), "0.content"),
        (lambda body, said: said.update(content=7), "0.content"),
        (lambda body, said: body.update(stream=1), "stream"),
    ],
)
def test_the_check_finds_a_fault_at_any_depth(model_class, spoil, fault):
    body = checked_request(model_class("m"), PROMPT)
    spoil(body, (body.get("messages") or body["input"])[0])
    with pytest.raises(AssertionError, match=fault):
        assert_valid(model_class, body)
