import dataclasses
import json
import pickle

import pytest

from runtime.errors import InvalidInputError
from runtime.models import OpenAIChat
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Prompt, ToolSpec
from tests.models.peers import HELLO, MODEL, PROMPT, Canned, ask


def body(model, prompt=PROMPT):
    return json.loads(model.render(prompt))


async def sent(model):
    connections = Canned([HELLO])
    await ask(connections, model)
    return connections.url, connections.sent_headers.get("authorization")


@pytest.mark.trio
@pytest.mark.parametrize("query", ["", "?api-version=2024-10-21"])
@pytest.mark.parametrize("end", ["", "/", "/chat/completions", "/chat/completions/"])
async def test_any_spelling_of_the_base_url_works_with_no_key(end, query):
    model = OpenAIChat("m", base_url=f"http://[::1]:8/v1{end}{query}")
    assert await sent(model) == (f"http://[::1]:8/v1/chat/completions{query}", None)


@pytest.mark.trio
async def test_the_environment_gives_defaults_that_travel_with_the_model(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "from-env\n")
    model = OpenAIChat("m", stop=["x"], extra_body={"a": [1]})
    assert (await sent(OpenAIChat("m", api_key="")))[1] is None
    monkeypatch.delenv("OPENAI_API_KEY")
    copy = pickle.loads(pickle.dumps(model))
    assert (copy, hash(copy)) == (model, hash(model))
    assert await sent(copy) == ("http://127.0.0.1/v1/chat/completions", "Bearer from-env")
    assert "from-env" not in copy.render(PROMPT) + repr(copy)


def test_a_model_cannot_be_changed():
    extra = {"a": [1]}
    model = OpenAIChat("m", extra_body=extra)
    extra["a"].append(2)
    assert body(model)["a"] == [1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.model = "other"


def test_an_endpoint_depends_on_the_key_and_not_on_options():
    endpoint = OpenAIChat("m", api_key="a").endpoint
    assert endpoint == OpenAIChat("m", api_key="a", seed=1, extra_headers={"trace": "1"}).endpoint
    assert endpoint != OpenAIChat("m", api_key="b").endpoint
    assert endpoint != OpenAIChat("m", api_key="a", extra_headers={"api-key": "b"}).endpoint


@pytest.mark.parametrize(
    "options",
    [
        {"model": " "},
        {"base_url": ""},
        {"base_url": "localhost:8080"},
        {"base_url": "http://me:hush/@host"},
        {"api_key": "hush\nhush"},
        {"api_key": b"hush"},
        {"temperature": float("nan")},
        {"top_p": 2},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"stop": [1]},
        {"max_retries": -1},
        {"progress_timeout": 0},
        {"rate_limit": 5},
        {"extra_headers": {"a b": "hush"}},
        {"extra_headers": {"Content-Length": "1"}},
        {"extra_body": {"a": object()}},
        {"extra_body": {"messages": []}},
    ],
)
def test_bad_input_is_refused_without_being_quoted(options):
    with pytest.raises(InvalidInputError) as caught:
        OpenAIChat(**{"model": "m", **options})
    assert "hush" not in f"{caught.value} {caught.value.__context__}"


def test_options_reach_the_request():
    model = OpenAIChat("m", temperature=0, top_p=0.5, stop="END", seed=0, max_tokens=9)
    assert body(model) == {
        "model": "m",
        "temperature": 0,
        "top_p": 0.5,
        "stop": ["END"],
        "seed": 0,
        "max_completion_tokens": 9,
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": [{"role": "user", "content": "Hi"}],
    }


@pytest.mark.parametrize(
    ("extra", "has", "lacks"),
    [
        ({}, "max_tokens", "max_completion_tokens"),
        ({"max_completion_tokens": 9}, "max_completion_tokens", "max_tokens"),
        ({"stream_options": None}, "stream", "stream_options"),
        ({"stream": False}, "stream", "stream_options"),
        ({"tool_choice": "auto"}, "stream", "tool_choice"),
    ],
)
def test_extra_body_replaces_and_removes_fields(extra, has, lacks):
    fields = body(OpenAIChat("m", base_url="http://127.0.0.1", max_tokens=9, extra_body=extra))
    assert has in fields
    assert lacks not in fields


@pytest.mark.parametrize(("written", "replayed"), [('{"a": 1}', '{"a": 1}'), ('{"a', "{}")])
def test_a_tool_round_is_rendered_with_valid_arguments(written, replayed):
    messages = (
        PromptMessage(Role.ASSISTANT, "", (ToolCall("c", "f", written),)),
        PromptMessage(Role.TOOL, "done", tool_call_id="c"),
    )
    fields = body(MODEL, Prompt(messages, (ToolSpec("f", "Does.", {"type": "object"}),)))
    spec = {"name": "f", "description": "Does.", "parameters": {"type": "object"}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": replayed}}
    assert fields["tools"] == [{"type": "function", "function": spec}]
    assert fields["messages"] == [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "c"},
    ]


@pytest.mark.parametrize(
    ("host", "length"), [("api.openai.com", 9), ("api.mistral.ai", 9), ("127.0.0.1", 41)]
)
def test_a_call_id_is_replaced_only_where_it_would_be_refused(host, length):
    call = PromptMessage(Role.ASSISTANT, "", (ToolCall("c" * 41, "f", "{}"),))
    prompt = Prompt((call, PromptMessage(Role.TOOL, "done", tool_call_id="c" * 41)))
    asked, result = body(OpenAIChat("m", base_url=f"https://{host}/v1"), prompt)["messages"]
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"]
    assert len(result["tool_call_id"]) == length
