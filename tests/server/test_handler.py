"""The routes serve a `Handler` as they do an `Agent`."""

import httpx
import pytest
from fastapi import FastAPI

from runtime import Handler
from runtime.server import ChatApi, Identity

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_handler_answers_in_a_session_and_refuses_what_it_cannot_do():
    async def body(turn):
        return f"Echo: {turn.question}"

    api = ChatApi(
        Handler(body, name="mine"), storage="memory://", identity=lambda: Identity("acme", "ann")
    )
    app = FastAPI()
    app.include_router(api.router)
    ask = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    async with (
        api.lifespan(),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http,
    ):
        reply = await http.post("/api/v1/chat/stream", json={"query": "Hi", "session_id": "s"})
        assert reply.text == "Echo: Hi"
        assert (await http.get("/v1/models")).json()["data"][0]["id"] == "mine"

        path, headers = "/v1/chat/completions", {"X-Conversation-Id": "s"}
        reply = await http.post(path, json=ask, headers=headers)
        assert reply.json()["choices"][0]["message"]["content"] == "Echo: Hi"
        tuned = await http.post(path, json={**ask, "temperature": 0}, headers=headers)
        assert "cannot honour temperature" in tuned.text
        assert "only in a session" in (await http.post(path, json=ask)).text
