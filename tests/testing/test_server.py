import json
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest

from runtime.errors import ModelError
from runtime.testing import Cut, EndEarly, HttpError, PlainJson, ScriptedServer, Stall, Thought
from runtime.values.messages import ToolCall

pytestmark = pytest.mark.anyio

USER = {"role": "user", "content": "hi"}
BODY = {"messages": [USER], "stream": True}
PATH = "/chat/completions"


@asynccontextmanager
async def serving(*args, **options):
    async with (
        ScriptedServer(*args, **options) as server,
        httpx.AsyncClient(base_url=server.base_url, verify=False) as client,
    ):
        yield server, client


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]


async def test_a_reply_streams_with_calls_and_usage_on_a_kept_connection():
    step = [Thought("hm"), "a", ToolCall("c0", "f", "{}"), ToolCall("c1", "f", "{}")]
    async with serving([step, "again"]) as (server, client):
        response = await client.post(PATH, json=BODY, headers={"X-Mine": "1"})
        *chunks, usage = events(response)
        thought, text, _, call, end = (chunk["choices"][0] for chunk in chunks)
        assert (thought["delta"], text["delta"]) == ({"reasoning_content": "hm"}, {"content": "a"})
        assert call["delta"]["tool_calls"][0]["index"] == 1
        assert end["finish_reason"] == "tool_calls"
        assert usage["usage"]["total_tokens"] == 3
        assert response.text.endswith("data: [DONE]\n\n")
        again = await client.post(PATH, json=BODY)
        assert again.extensions["network_stream"] is response.extensions["network_stream"]
        assert (server.requests[0].headers["x-mine"], server.requests[0].body) == ("1", BODY)
        assert server.prompts[0].messages[0].text == "hi"


async def test_faults_reach_the_client():
    script = [
        HttpError(429, "slow down", {"Retry-After": "3"}),
        ModelError("no money", kind="quota"),
        ["a", ModelError("broke", kind="unavailable")],
        ["a", EndEarly()],
        [PlainJson(), "a", "b"],
        ["a", Cut()],
    ]
    async with serving(script) as (_, client):
        limited, quota, broken, early, plain = [
            await client.post(PATH, json=BODY) for _ in range(5)
        ]
        with pytest.raises(httpx.RemoteProtocolError):
            await client.post(PATH, json=BODY)
        assert "call 7" in (await client.post(PATH, json=BODY)).text
    assert (limited.status_code, limited.text) == (429, "slow down")
    assert limited.headers["retry-after"] == "3"
    assert quota.json()["error"]["code"] == "insufficient_quota"
    assert events(broken)[1]["error"]["message"] == "broke"
    assert [chunk["choices"][0]["finish_reason"] for chunk in events(early)] == [None]
    assert plain.json()["choices"][0]["message"]["content"] == "ab"


@pytest.mark.parametrize("keep_alive", [None, 0.001])
async def test_a_hang_up_is_noticed_during_a_stall(keep_alive):
    async with serving([Stall(keep_alive)]) as (server, _):
        url = httpx.URL(server.base_url)
        body = json.dumps(BODY)
        async with await anyio.connect_tcp(url.host, url.port) as socket:
            head = f"POST {PATH} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
            await socket.send((head + body).encode())
            seen = b""
            while (b": keep-alive" if keep_alive else b"200 OK") not in seen:
                seen += await socket.receive()
            assert (server.open_connections, server.open_streams) == (1, 1)
        await server.wait_for_no_connections()
        assert server.open_streams == 0


async def test_wrong_requests_are_refused_and_use_no_step():
    async with serving(["ok"], api_key="k", strict=True) as (server, client):
        assert (await client.post(PATH, json=BODY)).status_code == 401
        client.headers["authorization"] = "Bearer k"
        assert (await client.get("/models")).status_code == 404
        assert (await client.post(PATH, content=b"{")).status_code == 400
        assert (await client.post(PATH, json={"messages": [USER, USER]})).status_code == 400
        assert (await client.post(PATH, json=BODY)).status_code == 200
        assert (len(server.requests), len(server.prompts)) == (5, 1)


async def test_an_exception_in_the_body_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with ScriptedServer():
            raise KeyError


async def test_a_cancellation_passes_through_the_server():
    with anyio.CancelScope() as scope:
        async with ScriptedServer():
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught


def test_the_server_runs_in_its_own_process():
    command = [sys.executable, "-m", "runtime.testing", "--chunks", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            response = httpx.post(process.stdout.readline().strip() + PATH, json=BODY)
        finally:
            process.terminate()
    assert events(response)[-1]["usage"]["completion_tokens"] == 3
