"""What one model wrote must suit the next, whichever they are."""

import json

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import (
    Agent,
    AnthropicMessages,
    Fallback,
    ModelError,
    OpenAIChat,
    OpenAIResponses,
    SlidingWindow,
    open_runtime,
)
from runtime.memory.composer import Composer, PromptSettings
from runtime.models.openai import dialects
from runtime.testing import HttpError, ScriptedModel, ScriptedServer, Thought, prompt_faults
from runtime.values.messages import PromptMessage, Role, ToolCall, TurnStatus
from runtime.values.model import Prompt, ToolSpec
from runtime.values.records import Marks, PastTurn
from tests.kit import call, session, statuses, texts
from tests.models.peers import DONE, Canned, ask, delta, event

TOOLS = (ToolSpec("f", "Does.", {"type": "object", "additionalProperties": False}),)
USER = PromptMessage(Role.USER, "u")
FORMATS = [OpenAIChat, AnthropicMessages, OpenAIResponses]


def chat(host, name="m", **options):
    return OpenAIChat(name, base_url=f"https://{host}/v1", api_key="", **options)


DEEPSEEK, MISTRAL = chat("api.deepseek.com"), chat("api.mistral.ai", seed=1)
GEMINI, OPENROUTER = chat("generativelanguage.googleapis.com"), chat("openrouter.ai")
CHATS = [DEEPSEEK, MISTRAL, GEMINI, OPENROUTER, chat("api.openai.com")]
MODELS = [*CHATS, AnthropicMessages("m", thinking=1024), OpenAIResponses("m")]


def written_by(model, *steps):
    return anyio.run(ask, Canned([*steps, DONE]), model).message


def calling(**fields):
    return delta("tool_calls", tool_calls=[{"id": "c", "function": {"name": "f"}, **fields}])


def sent(model, *messages, tools=TOOLS):
    return json.loads(model.render(Prompt(messages, tools)))["messages"]


CALLS = st.builds(
    ToolCall,
    st.sampled_from(["c", "functions.f:0", "x" * 70, "abcdefghi"]),
    st.sampled_from(["f", "multi_tool_use.parallel", "查询", "f<|channel|>" * 9, ""]),
    st.just("{}"),
)


@st.composite
def turns(draw):
    messages = [USER]
    for calls in draw(st.lists(st.lists(CALLS, min_size=1, max_size=2), max_size=2)):
        own = {
            "author": draw(st.sampled_from(CHATS))._author,
            "reasoning_field": "reasoning_content",
        }
        text, reasoning = draw(st.sampled_from(["", " ", "a"])), draw(st.sampled_from(["", "hm"]))
        messages.append(
            PromptMessage(Role.ASSISTANT, text, tuple(calls), reasoning=reasoning, opaque=own)
        )
        answered = calls[: draw(st.integers(0, 2))]
        messages += [PromptMessage(Role.TOOL, "r", tool_call_id=each.id) for each in answered]
    return tuple(messages)


ENDS = st.sampled_from([each for each in TurnStatus if not each.is_open])


@given(st.lists(st.tuples(turns(), ENDS, st.sampled_from(["", "a"])), max_size=3), turns())
def test_any_history_is_valid_for_every_provider(ended, current):
    past = [
        PastTurn(number, status, (*messages, PromptMessage(Role.ASSISTANT, reply)))
        for number, (messages, status, reply) in enumerate(ended, 1)
    ]
    settings = PromptSettings(SlidingWindow(4), system=("s",), tools=TOOLS)
    prompt = Composer(settings, past, Marks()).compose(current)
    assert [fault for model in MODELS for fault in prompt_faults(prompt, model)] == []


@pytest.mark.parametrize(
    ("host", "fault"),
    [
        ("api.deepseek.com", "reasoning"),
        (GEMINI._route.host, "signature"),
        ("api.mistral.ai", "nine"),
    ],
)
def test_a_request_that_ignores_its_providers_rules_has_a_fault(host, fault, monkeypatch):
    monkeypatch.setattr(dialects, "_BY_DOMAIN", {})
    asked = PromptMessage(Role.ASSISTANT, "", (ToolCall("c", "f", "{}"),))
    prompt = Prompt((USER, asked, PromptMessage(Role.TOOL, "r", tool_call_id="c")), TOOLS)
    [found] = prompt_faults(prompt, chat(host))
    assert fault in found


async def f():
    return "done"


@pytest.mark.anyio
@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
async def test_a_fallback_carries_on_in_the_middle_of_a_tool_loop(first, second):
    script = [
        [Thought("hm"), call("made.up", "f:0")],
        HttpError(503),
        [Thought("so"), call("f")],
        "ok",
    ]
    async with ScriptedServer(script, strict=True) as server:
        models = [
            kind(
                name,
                base_url=server.base_url,
                **({"thinking": 1024} if kind is AnthropicMessages else {}),
            )
            for kind, name in ((first, "a"), (second, "deepseek-b"))
        ]
        async with open_runtime(Agent(Fallback(models), tools=[f]), storage="memory://") as rt:
            assert (await session(rt).send("q")).text == "ok"
            assert (await session(rt).history())[1].tool_calls[0].name == "made.up"


@pytest.mark.anyio
@pytest.mark.parametrize("kind", FORMATS)
async def test_an_empty_reply_completes_a_turn_that_has_spoken(kind, storage):
    async with ScriptedServer(
        [["Noted.", call("f")], call("f", "d"), "", "ok"], strict=True
    ) as server:
        agent = Agent(kind("m", base_url=server.base_url), tools=[f])
        async with open_runtime(agent, storage=storage) as rt:
            turn = await session(rt).start("q", request_id="r")
            assert [piece async for piece in turn.text()] == ["Noted."]
            reply = await turn.result()
            assert (reply.text, reply.usage.input_tokens) == ("Noted.", 1 + 3 + 4)
            assert await session(rt).send("q", request_id="r") == reply
            assert texts(await session(rt).history()) == ["q", "Noted.", "done", "", "done", ""]
            assert (await session(rt).send("next")).text == "ok"


@pytest.mark.anyio
async def test_an_empty_reply_fails_a_turn_that_has_said_nothing():
    model = ScriptedModel(["Hello.", call("f"), ""], max_retries=0)
    async with open_runtime(Agent(model, tools=[f]), storage="memory://") as rt:
        await session(rt).send("q")
        with pytest.raises(ModelError, match="empty"):
            await session(rt).send("again")
        assert (await statuses(session(rt)))[-1] == "failed"


@pytest.mark.anyio
async def test_a_reply_that_never_leaves_its_think_tags_says_so():
    async with ScriptedServer("<think>Hmm.") as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url))
        async with open_runtime(agent, storage="memory://") as rt:
            with pytest.raises(ModelError, match="empty reply, with only reasoning"):
                await session(rt).send("q")


def test_deepseek_gets_all_its_reasoning_and_an_empty_one_for_anothers():
    steps = delta(reasoning_content="hm"), delta("stop", content="a")
    own, other = written_by(DEEPSEEK, *steps), written_by(OPENROUTER, *steps)
    wire = sent(DEEPSEEK, own, USER, other)
    assert [each.get("reasoning_content") for each in wire] == ["hm", None, ""]
    assert "reasoning_content" not in sent(chat("api.groq.com", "deepseek-r1"), other)[0]


def test_mistral_gets_its_thinking_as_parts_of_the_content():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
        {"type": "text", "text": "a"},
    ]
    own = written_by(MISTRAL, delta(content=parts))
    assert sent(MISTRAL, own) == [{"role": "assistant", "content": parts}]
    assert sent(chat("api.mistral.ai", "n"), own) == [{"role": "assistant", "content": "a"}]


def test_gemini_gets_its_own_signature_or_else_the_stand_in():
    step = calling(extra_content={"google": {"thought_signature": "abc"}})
    wire = sent(GEMINI, written_by(GEMINI, step), written_by(OPENROUTER, step))
    extras = [each["tool_calls"][0]["extra_content"]["google"] for each in wire]
    assert [each["thought_signature"] for each in extras] == [
        "abc",
        "skip_thought_signature_validator",
    ]


def test_reasoning_details_go_back_as_whole_blocks_and_only_to_their_author():
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "c2ln", "index": 0}
    fragments = [
        text | {"text": "a\ud83d", "signature": ""},
        text | {"text": "\ude00"},
        text | {"signature": "s1"},
        text | {"text": "b", "signature": "s2"},
        sealed,
        sealed,
    ]
    own = written_by(
        OPENROUTER, *(delta(reasoning_details=[each]) for each in fragments), calling()
    )
    assert own.reasoning == "a😀b"
    whole = [text | {"text": "a😀", "signature": "s1"}, *fragments[3:]]
    assert sent(OPENROUTER, own)[0]["reasoning_details"] == whole
    assert "reasoning_details" not in sent(chat("openrouter.ai", "n"), own)[0]


@pytest.mark.parametrize(("total", "output"), [(112, 102), (12, 2), (0, 2)])
def test_thinking_that_is_only_in_the_total_is_counted(total, output):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": total}
    steps = [delta("stop", content="a"), event({"choices": [], "usage": usage})]
    assert anyio.run(ask, Canned(steps), GEMINI).usage.output_tokens == output


@pytest.mark.parametrize(
    ("host", "fields"),
    [
        ("a.services.ai.azure.com", {"max_completion_tokens", "seed", "stream_options"}),
        ("a.openai.azure.us", {"max_completion_tokens", "seed", "stream_options"}),
        ("eastus.api.cognitive.microsoft.com", {"max_completion_tokens", "seed", "stream_options"}),
        ("api.deepseek.com", {"max_tokens", "seed", "stream_options"}),
        ("api.mistral.ai", {"max_tokens", "random_seed"}),
    ],
)
def test_options_have_the_names_that_the_host_knows(host, fields):
    body = json.loads(chat(host, max_tokens=9, seed=1).render(Prompt((USER,))))
    assert body.keys() - {"model", "messages", "stream"} == fields


def test_gemini_at_a_gateway_gets_no_additional_properties():
    prompt = Prompt((USER,), TOOLS)
    assert "additionalProperties" not in chat("localhost", "google/gemini-3-pro").render(prompt)
    assert "additionalProperties" in chat("localhost").render(prompt)
