import json
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from fastapi import FastAPI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from runtime import Agent, InvalidInputError, ModelError, open_runtime
from runtime.server import ChatApi, Identity, Tracing
from runtime.testing import ScriptedModel
from tests.kit import call, session

pytestmark = pytest.mark.anyio

TURNS = "/api/v1/sessions/orders/turns"
SAID = [{"role": "user", "content": "secret question"}]
ROUTES = {
    TURNS: {"text": "secret question"},
    "/api/v1/chat/stream": {"query": "secret question"},
    "/v1/chat/completions": {"model": "m1", "messages": SAID, "stream": True, "stop": ["secret"]},
}


@asynccontextmanager
async def traced(script, **options):
    """Give a client and a list, which has the spans once the server has drained."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    chat = ChatApi(
        Agent(ScriptedModel(script, name="m1")),
        identity=lambda: Identity("acme", "secret-user"),
        storage="memory://",
        tune=lambda agent, sampling: agent,
        observers=[Tracing(provider_name="openai", tracer_provider=provider, **options)],
    )
    app = FastAPI()
    app.include_router(chat.router)

    async def host(scope, receive, send):
        with provider.get_tracer("host").start_as_current_span("request"):
            await app(scope, receive, send)

    spans = []
    client = httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://test")
    async with chat.lifespan(), client:
        yield client, spans
    spans += sorted(exporter.get_finished_spans(), key=lambda span: span.name == "request")


@pytest.mark.parametrize("path", ROUTES)
async def test_a_span_is_a_child_of_the_request_and_holds_no_text(path):
    async with traced("secret answer") as (client, spans):
        (await client.post(path, json=ROUTES[path])).raise_for_status()

    *calls, span, request = spans
    assert span.parent == request.context
    assert span.attributes["gen_ai.usage.output_tokens"] == 2
    assert [each.parent for each in calls] == ([] if "v1/chat/c" in path else [span.context])
    assert not any("secret" in each.to_json() for each in spans)


async def test_a_turns_span_outlives_its_request():
    go_on = anyio.Event()
    async with traced([[go_on, "Late"]]) as (client, spans):
        await client.post(TURNS, json={"text": "Hi there"})
        go_on.set()

    _, span, _ = spans
    assert (span.name, span.kind) == ("invoke_agent", SpanKind.INTERNAL)
    assert [event.name for event in span.events] == ["session_runtime.first_text"]
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m1",
        "gen_ai.conversation.id": "orders",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 2,
        "gen_ai.usage.output_tokens": 1,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "session_runtime.tenant": "acme",
        "session_runtime.route": "turns",
        "session_runtime.status": "completed",
        "session_runtime.turn": 1,
    }


async def test_a_stateless_call_is_a_chat_span_with_text_if_asked():
    async with traced("Hello", capture_text=True) as (client, spans):
        body = {"model": "m1", "messages": SAID, "temperature": 0.0}
        await client.post("/v1/chat/completions", json=body)

    span, _ = spans
    assert (span.name, span.kind) == ("chat m1", SpanKind.CLIENT)
    assert span.attributes["gen_ai.request.temperature"] == 0
    assert json.loads(span.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "secret question"}]}
    ]
    parts = [{"type": "text", "content": "Hello"}]
    assert json.loads(span.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": parts, "finish_reason": "stop"}
    ]


async def test_a_failure_gives_its_kind_and_not_its_words():
    async with traced([ModelError("You said: secret", kind="content_filter")]) as (client, spans):
        await client.post(TURNS, json={"text": "Hi"})

    assert [span.name for span in spans] == ["chat m1", "invoke_agent", "request"]
    for span in spans[:2]:
        assert span.status.status_code is StatusCode.ERROR
        assert span.attributes["error.type"] == "content_filter"
        assert "secret" not in span.to_json()


@pytest.mark.parametrize("capture_text", [False, True])
async def test_a_tools_own_spans_are_children_of_its_span(capture_text):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    async def find(order: str) -> str:
        """Find an order."""
        with provider.get_tracer("host").start_as_current_span("query"):
            return "secret result"

    agent = Agent(ScriptedModel([call("find", order="secret"), "Ok"], name="m1"), tools=[find])
    tracing = Tracing(tracer_provider=provider, capture_text=capture_text)
    async with open_runtime(agent, storage="memory://", observers=[tracing]) as rt:
        await session(rt).send("Hi")

    first, query, tool, second, turn = exporter.get_finished_spans()
    assert [span.name for span in (first, tool, second)] == [
        "chat m1",
        "execute_tool find",
        "chat m1",
    ]
    assert {span.parent.span_id for span in (first, tool, second)} == {turn.context.span_id}
    assert query.parent == tool.context
    assert tool.to_json().count("secret") == (2 if capture_text else 0)


async def test_a_stopped_turn_is_no_error():
    async with traced([[anyio.Event()]]) as (client, spans):
        await client.post(TURNS, json={"text": "Hi"})
        await client.post(f"{TURNS}/1/cancel")

    assert spans[-3].attributes["session_runtime.status"] == "cancelled"
    assert all(span.status.status_code is StatusCode.UNSET for span in spans)


def test_a_text_cannot_turn_capture_on():
    with pytest.raises(InvalidInputError, match="capture_text"):
        Tracing(capture_text="false")
