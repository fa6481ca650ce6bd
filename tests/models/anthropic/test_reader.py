import json

import pytest

from runtime import AnthropicMessages, ModelError
from runtime.models import HttpConnections
from tests.models.peers import Canned, Collector, RawServer, ask, response
from tests.models.test_cases import outcome, recording

pytestmark = pytest.mark.anyio
MODEL = AnthropicMessages("m", base_url="http://127.0.0.1:1")


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def block(index, kind, *deltas, **fields):
    start = event("content_block_start", index=index, content_block={"type": kind, **fields})
    return start + "".join(event("content_block_delta", index=index, delta=d) for d in deltas)


def stop(reason, **usage):
    return event("message_delta", delta={"stop_reason": reason}, usage=usage) + event(
        "message_stop"
    )


def call(index, *pieces):
    return block(index, "tool_use", *({"partial_json": p} for p in pieces), id="c", name="f")


def error(kind, message="No.", **fields):
    return json.dumps({"type": "error", "error": {"type": kind, "message": message, **fields}})


def case(name, body, status=200, **expect):
    return {"name": name, "status": status, "body": body, "expect": expect}


HI = block(0, "text", {"text": "Hi"})
CASES = [
    recording(
        "anthropic_messages_stream",
        text="The capital of France is Paris. Paris is a city that is known for its historical "
        "landmarks, cultural institutions, and cultural",
        finish_reason="length",
        input_tokens=25,
        cached_tokens=24,
        output_tokens=24,
    ),
    recording("anthropic_error_context_overflow", 400, error="context_length"),
    *(
        case(reason, HI + stop(reason), text="Hi", finish_reason=finish)
        for reason, finish in {
            "end_turn": "stop",
            "stop_sequence": "stop",
            "model_context_window_exceeded": "length",
            "pause_turn": "pause_turn",
        }.items()
    ),
    case("no room", stop("model_context_window_exceeded"), error="context_length"),
    case("refusal", HI + stop("refusal"), error="content_filter"),
    case("schema", call(0, "{}") + stop("schema_enforcement_failed"), error="incomplete"),
    case(
        "two calls",
        call(0, '{"a"', ": 1}") + event("ping") + call(1, "") + stop("tool_use"),
        tool_calls=[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {}}],
        finish_reason="tool_calls",
    ),
    case("capped call", HI + call(1, '{"a') + stop("max_tokens"), text="Hi", tool_calls=[]),
    case("cut call", HI + call(1, '{"a'), error="incomplete", retryable=True),
    case("empty", stop("end_turn"), error="incomplete"),
    case("wrong shape", block(0, "text", {"text": 5}), error="incomplete"),
    case("unknown block", block(1, "new", {"text": "x"}) + HI + stop("end_turn"), text="Hi"),
    case(
        "split pair",
        block(0, "text", {"text": "\ud83d"}, {"text": "\ude00"}) + stop("end_turn"),
        text="😀",
    ),
    case(
        "usage",
        event("message_start", message={"usage": {"input_tokens": 1, "output_tokens": 1}})
        + HI
        + stop("end_turn", cache_creation_input_tokens=20, cache_read_input_tokens=300),
        input_tokens=321,
        cached_tokens=300,
    ),
    case("late error", f"{HI}data: {error('overloaded_error')}\n\n", error="unavailable"),
    case("529", error("overloaded_error"), 529, error="unavailable", retryable=True),
    case("429", error("rate_limit_error"), 429, error="rate_limit"),
    case(
        "spend limit",
        error("rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
        429,
        error="quota",
    ),
    case("key", error("authentication_error"), 401, error="auth"),
    case("long", error("invalid_request_error", "prompt is too long"), 400, error="context_length"),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@each_case
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_case_gives_its_result_wherever_it_is_split(case, anyio_backend):
    body = case["body"].encode()
    splits = [[body[:at], body[at:]] for at in range(len(body))]
    for steps in [*splits, [bytes([byte]) for byte in body]]:
        result = await outcome(Canned(steps, case["status"]), MODEL)
        assert case["expect"].items() <= result.items()


@each_case
async def test_a_case_gives_its_result_over_a_socket(case):
    with RawServer(response(case["body"].encode(), case["status"])) as server:
        async with HttpConnections() as connections:
            result = await outcome(connections, AnthropicMessages("m", base_url=server.url))
        await server.all_closed()
    assert case["expect"].items() <= result.items()


@pytest.mark.parametrize("flood", [block(1, "text"), block(1, "redacted_thinking", data="x" * 99)])
async def test_blocks_that_show_nothing_count_toward_the_cap(flood):
    with pytest.raises(ModelError, match="longer than 500"):
        await ask(Canned([flood.encode()] * 99), MODEL, Collector(500))
