"""Images and PDFs reach the provider in each wire format, as the scripted server reads them."""

import json
from itertools import pairwise, permutations

import pytest

from runtime import Agent, AnthropicMessages, Attachment, OpenAIChat, open_runtime
from runtime.model import Prompt, PromptMessage, Role, ToolCall
from runtime.models.anthropic import request
from runtime.testing import ScriptedServer, Thought
from runtime.values.attachments import attach, blobs_of
from tests.files import image, pdf
from tests.kit import session
from tests.models.sdk_types import MODELS, assert_valid

PHOTO, CHART = image(1, "photo.png"), image(2)
REPORT = Attachment(pdf(), "application/pdf", name="report.pdf")
CALLS = [ToolCall("a", "draw", "{}"), ToolCall("b", "count", "{}")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def draw():
    """Draw a chart."""
    return [CHART, REPORT]


def count() -> int:
    """Count."""
    return 3


def files(prompt):
    return [
        (message.role, ref.media_type, prompt.attachments[ref.id])
        for message in prompt.messages
        for ref in message.attachments
    ]


def expected(model_class):
    of_results = Role.USER if model_class is OpenAIChat else Role.TOOL
    sent = [(Role.USER, PHOTO), (Role.USER, REPORT), (of_results, CHART), (of_results, REPORT)]
    return [(role, each.media_type, each.data) for role, each in sent]


def agent(model_class, server, **options):
    return Agent(model_class("m", base_url=server.base_url, **options), tools=[draw, count])


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(("first", "second"), [*permutations(MODELS, 2)])
async def test_files_are_in_valid_requests_before_and_after_a_change_of_provider(
    first, second, sqlite
):
    async with ScriptedServer([CALLS, "A chart.", "Still here."], strict=True) as server:
        async with open_runtime(agent(first, server), storage=sqlite) as rt:
            await session(rt).send("", attachments=[PHOTO, REPORT])
        async with open_runtime(agent(second, server), storage=sqlite) as rt:
            await session(rt).send("And now?")
    assert [files(each) for each in server.prompts[1:]] == [expected(first), expected(second)]
    assert server.prompts[0].messages[0].attachments[1].name == "report.pdf"
    for model_class, sent in zip((first, first, second), server.requests, strict=True):
        assert_valid(model_class, sent.body)


@pytest.mark.parametrize("after", [(), ("user",), ("assistant", "user")])
def test_chat_sends_a_rounds_files_after_it_in_an_order_that_mistral_takes(after):
    messages = (
        PromptMessage(Role.USER, "Draw."),
        PromptMessage(Role.ASSISTANT, "", tuple(CALLS)),
        attach(PromptMessage(Role.TOOL, "Drawn.", tool_call_id="a"), [PHOTO]),
        PromptMessage(Role.TOOL, "3", tool_call_id="b"),
        *(PromptMessage(Role(role), "More.") for role in after),
    )
    prompt = Prompt(messages, attachments=blobs_of([PHOTO]))
    sent = json.loads(OpenAIChat("m").render(prompt))["messages"]
    assert [each["content"] for each in sent[2:4]] == ["[image: photo.png] Drawn.", "3"]
    assert [part["type"] for part in sent[5]["content"]] == ["image_url", "text"]
    neighbours = set(pairwise(each["role"] for each in sent))
    assert not neighbours & {("tool", "user"), ("user", "user"), ("assistant", "assistant")}
    assert ("More." in str(sent[-1])) == bool(after)


@pytest.mark.anyio
@pytest.mark.usefixtures("_in_a_worker_too")
async def test_signed_thinking_is_sent_again_after_files():
    script = [[Thought("One."), *CALLS], [Thought("Two."), "A chart."], "Bye."]
    async with ScriptedServer(script, strict=True) as server:
        thinker = agent(AnthropicMessages, server, thinking="adaptive")
        async with open_runtime(thinker, storage="memory://") as rt:
            await session(rt).send("Look.", attachments=[image(side=64)])
            await session(rt).send("Thanks.")
    assert [m.reasoning for m in server.prompts[-1].messages if m.reasoning] == ["One.", "Two."]


@pytest.mark.parametrize("role", [Role.USER, Role.TOOL])
def test_the_seal_tells_files_apart_without_hashing_them_whole(role, monkeypatch):
    def body(file):
        message = attach(PromptMessage(role, "Look.", tool_call_id="a"), [file])
        prompt = Prompt((message,), attachments=blobs_of([file]))
        return json.loads(AnthropicMessages("m").render(prompt))

    bodies, hashed = [body(image(seed, side=300)) for seed in (1, 2, 1)], []
    monkeypatch.setattr(request, "dump", lambda value: hashed.append(str(value)) or str(value))
    reply = PromptMessage(Role.ASSISTANT, "Seen.")
    one, other, same = (request.Prefix(each).seal(reply) for each in bodies)
    assert one == same != other
    assert max(map(len, hashed)) < 3000
