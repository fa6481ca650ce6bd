"""Known habits of real servers, and recordings of llama.cpp."""

import json
from pathlib import Path

import pytest

from runtime.errors import ModelError
from tests.models.peers import MODEL, Canned, Collector, RawServer, ask, response

pytestmark = pytest.mark.anyio
FOLDER = Path(__file__).parent / "cases"


def recording(name, status=200, **expect):
    body = (FOLDER / "llama.cpp" / f"{name}.txt").read_bytes().decode()
    return {"name": name, "status": status, "headers": {}, "body": body, "expect": expect}


CASES = [
    *json.loads((FOLDER / "streams.json").read_bytes()),
    recording("chat_stream_finish_length", text="I've been waiting", finish_reason="length"),
    recording(
        "chat_stream_include_usage",
        text="The capital of France is Paris. It is a city that has been a beacon of culture, "
        "art, and innovation for",
        input_tokens=37,
        output_tokens=24,
        cached_tokens=36,
    ),
    recording(
        "tools_twoshot_auto_stream",
        tool_calls=[{"name": "get_weather", "arguments": {"city": "Paris"}}],
        finish_reason="tool_calls",
    ),
    *(
        recording("error_context_overflow_stream", status, error="context_length", retryable=False)
        for status in (200, 400, 500)
    ),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


async def outcome(connections, model=MODEL):
    sink = Collector()
    try:
        completion = await ask(connections, model, sink)
    except ModelError as error:
        return {"error": error.kind, "retryable": error.retryable}
    message, usage = completion.message, completion.usage
    assert ("".join(sink.pieces), "".join(sink.thoughts)) == (message.text, message.reasoning)
    assert all(sink.pieces)
    return {
        "text": message.text,
        "finish_reason": completion.finish_reason,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
        "tool_calls": [
            {"name": call.name, "arguments": json.loads(call.arguments)}
            for call in message.tool_calls
        ],
    }


@each_case
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_a_case_gives_its_result_wherever_it_is_split(case, anyio_backend):
    body = case["body"].encode()
    splits = [[body[:at], body[at:]] for at in range(len(body))]
    for steps in [*splits, [bytes([byte]) for byte in body]]:
        result = await outcome(Canned(steps, case["status"], case["headers"]))
        assert case["expect"].items() <= result.items()


@each_case
async def test_a_case_gives_its_result_over_a_socket(case, transport):
    with RawServer(response(case["body"].encode(), case["status"], case["headers"])) as server:
        async with transport() as connections:
            result = await outcome(connections, server.model)
        await server.all_closed()
    assert case["expect"].items() <= result.items()
