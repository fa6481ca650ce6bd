import json
import pickle

import pytest

from runtime import Agent, AnthropicMessages, InvalidInputError, OpenAIChat, open_runtime
from runtime.model import LlmCall, Prompt, PromptMessage, Role, ToolCall, ToolSpec
from runtime.models import HttpConnections
from runtime.testing import PlainJson, ScriptedServer, Thought
from tests.kit import session
from tests.models.peers import PROMPT, Canned, Collector, ask

pytestmark = pytest.mark.anyio
SYSTEM, USER = PromptMessage(Role.SYSTEM, "s"), PromptMessage(Role.USER, "u")
REPLY = PromptMessage(Role.ASSISTANT, "a")
TOOLS = (ToolSpec("f", "Does.", {"type": "object"}),)


def tool_round(id_="c", name="f", arguments="{}", result="r"):
    call = PromptMessage(Role.ASSISTANT, "", (ToolCall(id_, name, arguments),))
    return call, PromptMessage(Role.TOOL, result, tool_call_id=id_)


async def run(model, *messages, tools=TOOLS):
    call = LlmCall("s", model.render(Prompt(messages, tools)))
    async with HttpConnections() as connections:
        return (await model.run(call, connections, Collector())).message


def body(model, *messages, tools=TOOLS):
    return json.loads(model.render(Prompt(messages, tools)))


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/messages"])
async def test_any_spelling_of_the_base_url_works_from_the_environment(end, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:1/api{end}?a=b")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "from-env")
    model = pickle.loads(pickle.dumps(AnthropicMessages("m")))
    connections = Canned([b'{"content": [{"type": "text", "text": "Hi"}]}'])
    await ask(connections, model)
    assert connections.url == "http://127.0.0.1:1/api/v1/messages?a=b"
    assert connections.sent_headers["x-api-key"] == "from-env"
    assert "anthropic-version" in connections.sent_headers
    assert "from-env" not in repr(model) + model.render(PROMPT)


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": ""},
        {"max_tokens": None},
        {"thinking": True},
        {"thinking": 4096},
        {"cache": "yes"},
        {"extra_body": {"system": "s"}},
    ],
)
def test_bad_input_is_refused(options):
    with pytest.raises(InvalidInputError):
        AnthropicMessages("m", **options)


@pytest.mark.parametrize("provider", [AnthropicMessages, OpenAIChat])
@pytest.mark.parametrize("tools", [(), TOOLS])
async def test_any_valid_prompt_is_accepted_by_a_strict_server(provider, tools):
    prompts = [
        (SYSTEM, REPLY, USER),
        (USER, REPLY),
        (SYSTEM,),
        (USER, *tool_round(result=" "), USER),
        (USER, *tool_round("functions.f:0", "no such.tool"), *tool_round("")),
        (USER, *tool_round(), *tool_round(), *tool_round()),
        (USER, *tool_round("a", arguments='{"a'), *tool_round("b", arguments="[1]")),
        (USER, *tool_round(arguments='{"a": 1e999}')),
    ]
    async with ScriptedServer("ok", strict=True, api_key="k") as server:
        model = provider("m", base_url=server.base_url, api_key="k")
        for messages in prompts:
            assert (await run(model, *messages, tools=tools)).text == "ok"


@pytest.mark.parametrize(
    ("options", "marks"),
    [({}, 4), ({"cache": False}, 0), ({"extra_body": {"cache_control": {"type": "ephemeral"}}}, 4)],
)
def test_there_are_at_most_four_cache_marks(options, marks):
    prompt = Prompt((SYSTEM, *(USER, REPLY) * 5, USER), TOOLS)
    assert AnthropicMessages("m", **options).render(prompt).count("cache_control") == marks


async def test_thinking_is_replayed_in_order_only_to_its_model_after_its_prefix():
    content = [
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "text", "text": "One 😀"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1.5}},
        {"type": "text", "text": "Two"},
    ]
    model = AnthropicMessages("m", thinking=1024)
    call = LlmCall("s", model.render(Prompt((SYSTEM, USER), TOOLS)))
    answer = Canned([json.dumps({"content": content, "stop_reason": "tool_use"}).encode()])
    tail = (await model.run(call, answer, Collector())).message, tool_round()[1]

    kept = body(model, SYSTEM, USER, *tail)
    assert (kept["messages"][1]["content"], "thinking" in kept) == (content, True)
    assert body(model, SYSTEM, USER, *tail, REPLY, USER)["messages"][1]["content"] == content
    for stripped in (
        body(model, USER, *tail),
        body(model, SYSTEM, USER, REPLY, USER, *tail),
        body(model, SYSTEM, USER, *tail, tools=()),
        body(AnthropicMessages("other", thinking=1024), SYSTEM, USER, *tail),
    ):
        assert [b["type"] for b in stripped["messages"][-2]["content"]] == ["text", "tool_use"]
        assert "thinking" not in stripped
    assert "thinking" in body(model, USER, *tail, REPLY, USER)


@pytest.mark.parametrize("form", [[], [PlainJson()]])
async def test_a_thinking_tool_loop_is_accepted_by_a_strict_server(form):
    step = [*form, Thought("Let "), Thought("me."), "On it.", ToolCall("c", "f", '{"a": 1}')]
    async with ScriptedServer(lambda _: step, strict=True) as server:
        model = AnthropicMessages("m", base_url=server.base_url, thinking=1024)
        messages = [SYSTEM, USER]
        for _ in range(3):
            messages += [await run(model, *messages), tool_round()[1]]
        await run(model, *messages[1:])
    assert [m.reasoning for m in server.prompts[2].messages[2::2]] == ["Let me."] * 2
    assert not any(m.reasoning for m in server.prompts[3].messages)


@pytest.mark.usefixtures("_in_a_worker_too")
async def test_a_session_changes_provider_between_turns(sqlite):
    async with ScriptedServer(lambda _: [Thought("hm"), "ok"], strict=True) as server:
        claude = AnthropicMessages("m", base_url=server.base_url, thinking="adaptive")
        gpt = OpenAIChat("m", base_url=server.base_url)
        for model in (gpt, claude, gpt, claude):
            async with open_runtime(Agent(model), storage=sqlite) as rt:
                assert (await session(rt).send("Hi")).text == "ok"
    thoughts = [[m.reasoning for m in prompt.messages[1::2]] for prompt in server.prompts]
    assert thoughts == [[], [""], ["", ""], ["", "hm", ""]]
