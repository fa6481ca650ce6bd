import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runtime import (
    Agent,
    InvalidInputError,
    LocalEmbeddings,
    ModelError,
    OpenAIEmbeddings,
    Recall,
    open_runtime,
)
from runtime.models import HttpConnections
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session
from tests.recall.kit import reasons, user

pytestmark = pytest.mark.anyio

KEY = "sk-0123456789abcdef"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.request = self.path, self.headers["authorization"], body
            status, answer = server.answer
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


async def embed(server, status, answer):
    server.answer = status, answer
    url = f"http://127.0.0.1:{server.server_port}/v1"
    async with HttpConnections() as connections:
        return await OpenAIEmbeddings("m", base_url=url, api_key=KEY).embed(["a", "b"], connections)


def data(*vectors):
    return {"data": [{"index": at, "embedding": each} for at, each in enumerate(vectors)][::-1]}


async def test_vectors_come_back_in_the_order_of_their_texts(server):
    vectors = await embed(server, 200, data([1, 0.5], [0, -2]))
    assert [struct.unpack("<2f", each) for each in vectors] == [(1, 0.5), (0, -2)]
    assert server.request == (
        "/v1/embeddings",
        f"Bearer {KEY}",
        {"model": "m", "input": ["a", "b"]},
    )


@pytest.mark.parametrize(
    ("status", "answer", "kind"),
    [
        (401, {"error": {"message": f"Bad key {KEY}"}}, "auth"),
        (200, {"error": {"code": 429, "message": KEY}}, "rate_limit"),
        (200, data([1]), "incomplete"),
        (200, data([1], [1, 2]), "incomplete"),
        (200, data([1], [float("nan")]), "incomplete"),
        (200, data([1], KEY), "incomplete"),
    ],
)
async def test_a_bad_answer_is_a_model_error_with_no_key_in_it(server, status, answer, kind):
    with pytest.raises(ModelError) as caught:
        await embed(server, status, answer)
    assert caught.value.kind == kind
    assert KEY not in f"{caught.value} {caught.value.__context__}"


def test_bad_options_are_refused_at_once(tmp_path):
    with pytest.raises(InvalidInputError, match="model"):
        OpenAIEmbeddings(" ")
    with pytest.raises(InvalidInputError, match="base_url"):
        OpenAIEmbeddings("m", base_url="nowhere")
    with pytest.raises(InvalidInputError, match=r"tokenizer\.json"):
        LocalEmbeddings(tmp_path)


@pytest.mark.slow
async def test_a_real_model_finds_a_fact_that_shares_no_word_with_the_question():
    try:
        embeddings = LocalEmbeddings("Xenova/all-MiniLM-L6-v2")
    except InvalidInputError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip("The model hub cannot be reached.")
    agent = Agent(ScriptedModel(), recall=Recall(200, embeddings=embeddings, timeout=30))
    async with open_runtime(agent, storage="memory://") as rt:
        fact = "Peanuts make me break out in hives."
        await session(rt).append([*user(fact, "长" * 800), *dialogue(100)])
        await session(rt).wait_until_indexed()
        assert reasons(await session(rt).preview("Any food allergies?"))[fact] == "similar"
