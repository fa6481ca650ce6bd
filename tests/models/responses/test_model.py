import json
import pickle
from dataclasses import replace

import pytest

from runtime import Agent, InvalidInputError, ModelError, OpenAIChat, OpenAIResponses, open_runtime
from runtime.testing import HttpError, PlainJson, ScriptedServer, Thought
from runtime.values.messages import ToolCall
from tests.kit import session
from tests.models.peers import PROMPT

pytestmark = pytest.mark.anyio

ROUND = [Thought("Look it up."), "Looking.", ToolCall("a", "find", "{}")]
ANSWER = [Thought("Found."), "Shipped."]
STALE = {"error": {"message": "No.", "code": "invalid_encrypted_content"}}


def find() -> str:
    """Find the order."""
    return "shipped"


def runtime(server, storage="memory://", name="m"):
    model = OpenAIResponses(name, base_url=server.base_url)
    return open_runtime(Agent(model, system="Be brief.", tools=[find]), storage=storage)


def outline(request):
    return [item.get("phase") or item.get("role") or item["type"] for item in request.body["input"]]


def test_the_options_are_sent_and_nothing_is_stored():
    model = OpenAIResponses("m", reasoning_effort="low", reasoning_summary="auto", max_tokens=50)
    assert json.loads(pickle.loads(pickle.dumps(model)).render(PROMPT)) == {
        "model": "m",
        "max_output_tokens": 50,
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
        "input": [{"type": "message", "role": "user", "content": "Hi"}],
    }
    assert "reasoning" not in OpenAIResponses("m").render(PROMPT)
    assert '"reasoning_effort":"none"' in OpenAIChat("m", reasoning_effort="none").render(PROMPT)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop": "x"}, "stop"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"extra_body": {"input": []}}, "input"),
        ({"extra_body": {"previous_response_id": "r"}}, "previous_response_id"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        OpenAIResponses("m", **options)


@pytest.mark.parametrize("how", [[], [PlainJson()]])
async def test_reasoning_and_phases_go_back_in_order_after_a_restart(sqlite, how):
    async with ScriptedServer([ROUND + how, ANSWER + how, "Bye."], strict=True) as server:
        async with runtime(server, sqlite) as rt:
            assert "Shipped." in (await session(rt).send("Where is it?")).text
        async with runtime(server, sqlite) as rt:
            await session(rt).send("Thanks.")
    assert outline(server.requests[2]) == [
        *("system", "user", "reasoning", "commentary", "function_call", "function_call_output"),
        *("reasoning", "final_answer", "user"),
    ]
    assert server.requests[2].body["input"][:6] == server.requests[1].body["input"]


async def test_another_model_gets_no_reasoning_and_no_ids(sqlite):
    async with ScriptedServer([ROUND, ANSWER, "Bye."], strict=True) as server:
        for name in ("m", "other"):
            async with runtime(server, sqlite, name) as rt:
                await session(rt).send("Where is it?")
    assert len(server.requests) == 3
    assert not any("id" in item or "phase" in item for item in server.requests[2].body["input"])


@pytest.mark.usefixtures("_in_a_worker_too")
async def test_refused_reasoning_is_dropped_once_and_for_all(sqlite):
    script = [ROUND, ANSWER, HttpError(400, STALE), ANSWER, "Bye."]
    async with ScriptedServer(script, strict=True) as server:
        for text in ("Where is it?", "And now?", "Thanks."):
            async with runtime(server, sqlite) as rt:
                await session(rt).send(text)
    refused, again, later = server.requests[2:]
    assert outline(again) == [each for each in outline(refused) if each != "reasoning"]
    assert later.body["input"][:-3] == again.body["input"]
    assert outline(later)[-3:] == ["reasoning", "final_answer", "user"]


@pytest.mark.parametrize(
    ("script", "requests"),
    [
        (["No reasoning.", HttpError(400, STALE)], 2),
        ([ANSWER, HttpError(400, STALE), HttpError(400, STALE)], 3),
        ([ANSWER, ["Shown.", HttpError(400, STALE)]], 2),
    ],
)
async def test_a_refusal_that_dropping_reasoning_cannot_mend_is_reported(script, requests):
    async with ScriptedServer(script) as server:
        model = OpenAIResponses("m", base_url=server.base_url, max_retries=0)
        async with open_runtime(Agent(model), storage="memory://") as rt:
            await session(rt).send("One.")
            with pytest.raises(ModelError, match=r"No\."):
                await session(rt).send("Two.")
    assert len(server.requests) == requests


async def test_a_reply_that_was_changed_goes_back_as_plain_text():
    async with ScriptedServer([ANSWER]) as server, runtime(server) as rt:
        await session(rt).send("One.")
        *earlier, reply, question = (await session(rt).preview("Two.")).messages
    changed = replace(PROMPT, messages=(*earlier, replace(reply, text="Merged."), question))
    body = json.loads(OpenAIResponses("m", base_url=server.base_url).render(changed))
    assert reply.opaque
    assert body["input"][2:-1] == [{"type": "message", "role": "assistant", "content": "Merged."}]
