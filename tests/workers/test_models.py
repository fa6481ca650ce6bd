"""The models' cases give the same results in a worker. tests/models repeats whole turns in one."""

import gzip

import pytest

from runtime import AnthropicMessages, Limits, ModelError, OpenAIChat, OpenAIResponses
from runtime.transport.connections import HttpConnections
from runtime.workers.calls import open_call_workers
from tests.models import test_cases
from tests.models.anthropic import test_reader as anthropic
from tests.models.peers import (
    HELLO,
    Collector,
    RawServer,
    ask,
    chunk,
    delta,
    event,
    head,
    response,
)
from tests.models.responses import test_reader as responses

pytestmark = pytest.mark.anyio

KEY = "sk-secret-0123456789"
GZIP = {"content-encoding": "gzip"}
# For each model, the start of a stream, and a whole one.
STREAMS = {
    OpenAIChat: (delta(content="Hi"), HELLO),
    OpenAIResponses: (
        responses.text("Hi"),
        responses.text("Hi") + responses.end(responses.SEALED, responses.message("Hi")),
    ),
    AnthropicMessages: (
        anthropic.HI.encode(),
        (anthropic.HI + anthropic.call(1, "{}") + anthropic.stop("tool_use")).encode(),
    ),
}
each_model = pytest.mark.parametrize("kind", STREAMS)


class InWorker:
    def __init__(self, workers, model):
        self.workers, self.model, self.render = workers, model, model.render

    async def run(self, call, connections, sink):
        return await self.workers.run(self.model, call, sink)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=[True, False], ids=["fast", "plain"])
async def workers(request):
    # With no connections on the loop, a call that was kept there would fail.
    async with open_call_workers(1, None, Limits(), request.param) as workers:
        yield workers


async def all_about(connections, model):
    sink = Collector(max_bytes=1000)
    try:
        outcome = await ask(connections, model, sink)
    except ModelError as error:
        outcome = type(error), str(error), vars(error)
    return outcome, "".join(sink.pieces), "".join(sink.thoughts)


async def test_every_case_gives_its_result_in_a_worker(workers):
    for kind, cases in (OpenAIChat, test_cases.CASES), (AnthropicMessages, anthropic.CASES):
        for case in cases:
            answer = response(case["body"].encode(), case["status"], case.get("headers"))
            with RawServer(answer) as server:
                model = InWorker(workers, kind("m", base_url=server.url))
                result = await test_cases.outcome(None, model)
            assert case["expect"].items() <= result.items(), case["name"]


@each_model
async def test_replies_and_errors_are_the_same_as_on_the_loop(workers, kind):
    start, whole = STREAMS[kind]
    refusal = b'{"error": {"message": "%b is wrong"}}' % KEY.encode()
    answers = [
        (None, response(whole)),
        (None, response(gzip.compress(whole), 200, GZIP)),
        ("unavailable", response(b"not gzip", 200, GZIP)),
        ("auth", response(refusal, 401)),
        ("auth", response(gzip.compress(refusal), 401, GZIP)),
        ("rate_limit", response(b"{}", 429, {"retry-after": "7"})),
        ("unavailable", response(start + event({"error": {"type": "overloaded_error"}}))),
        ("incomplete", response(start)),
        ("incomplete", response(whole.replace(b'"H', b'"' + b"H" * 1001))),
    ]
    async with HttpConnections() as connections:
        for error_kind, answer in answers:
            with RawServer(answer) as server:
                model = kind("m", base_url=server.url, api_key=KEY)
                here = await all_about(connections, model)
                there = await all_about(None, InWorker(workers, model))
            assert there == here
            assert (there[0][2]["kind"] if isinstance(there[0], tuple) else None) == error_kind
            assert KEY not in str(there)


@each_model
@pytest.mark.parametrize("option", ["first_token_timeout", "progress_timeout"])
async def test_a_silent_server_meets_a_time_out_and_is_hung_up_on(workers, kind, option):
    shown = "Hi" if option == "progress_timeout" else ""

    def stall(peer):
        peer.sendall(head() + (chunk(STREAMS[kind][0]) if shown else b""))
        peer.recv(1)

    with RawServer(stall) as server:
        model = kind("m", base_url=server.url, **{option: 0.05})
        (_, message, fields), text, _ = await all_about(None, InWorker(workers, model))
        await server.all_closed()
    assert (fields["kind"], fields["retryable"], text) == ("timeout", True, shown)
    assert option in message
