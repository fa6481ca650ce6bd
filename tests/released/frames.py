"""Holds one conversation with a real server, and lists all that comes back, a value on a line.

`v1/frames.txt` is what this printed on the released library. A new field or header only adds a
line. Lengths are listed too, so a new frame in one of these streams changes a line.
"""

import json
import re
import socket
from collections import defaultdict
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
import httpx
import uvicorn
from fastapi import FastAPI, Header, HTTPException

from runtime import Agent, ModelError
from runtime.server import ChatApi, Identity, Metrics, operator_router
from runtime.testing import ScriptedModel, Thought, ToolCall
from tests.released.shop import ERROR_KINDS, find_order

_HEADERS = ["content-type", "cache-control", "retry-after", "x-should-retry", "x-accel-buffering"]
# These differ from run to run, or are prose that may be improved. Their form is listed.
_VARYING = {"created", "score", "p50", "p95"}
_FORMS = {
    r"\d{4}-\d\d-\d\dT[\d:.]+Z": "<time>",
    r"^chatcmpl-[0-9a-f]{32}$": "chatcmpl-<hex>",
    r"^[0-9a-f]{12,}(?=-)": "<session>",
}
_CHAT = "/api/v1/sessions/chat"
_OPENAI = "/v1/chat/completions"
_GATEWAY = "/api/v1/chat/stream"


def _identify(authorization: Annotated[str | None, Header()] = None):
    if authorization != "Bearer ann":
        raise HTTPException(401, "Send a key.")
    return Identity("acme", "ann")


def _values(route, value):
    if isinstance(value, dict):
        for key, each in value.items():
            is_prose = key == "message" and isinstance(each, str)
            if is_prose or key in _VARYING:
                yield f"{route}.{key} is a {type(each).__name__}"
            else:
                yield from _values(f"{route}.{key}", each)
    elif isinstance(value, list):
        yield f"{route} has length {len(value)}"
        for place, each in enumerate(value):
            yield from _values(f"{route}[{place}]", each)
    else:
        for pattern, form in _FORMS.items() if isinstance(value, str) else ():
            value = re.sub(pattern, form, value)
        yield f"{route} = {json.dumps(value, ensure_ascii=False)}"


def _parse(content_type, text):
    if text and content_type.startswith("application/json"):
        return json.loads(text)
    if not content_type.startswith("text/event-stream"):
        return text
    blocks = [each for each in text.split("\n\n") if each and not each.startswith(":")]
    frames = [dict(line.split(": ", 1) for line in each.split("\n")) for each in blocks]
    for frame in frames:
        if frame["data"] != "[DONE]":
            frame["data"] = json.loads(frame["data"])
    return frames


class _Client:
    def __init__(self, http, gates):
        self.http = http
        self._gates = gates
        self.facts = []

    async def ask(self, name, method, path, body=None, headers=None, release=None):
        """Once the word "One" has arrived, let the model go on with the question `release`."""
        text, is_whole = "", True
        async with self.http.stream(method, path, json=body, headers=headers) as response:
            try:
                async for piece in response.aiter_text():
                    text += piece
                    if release and "One" in text:
                        self._gates[release].set()
            except httpx.RemoteProtocolError:
                is_whole = False
        seen = {each: response.headers[each] for each in _HEADERS if each in response.headers}
        seen |= {"status": response.status_code, "is_whole": is_whole}
        self.facts += _values(name, {**seen, "body": _parse(seen.get("content-type", ""), text)})

    async def turn(self, name, text, number, session=_CHAT, headers=None):
        """Take a turn, and list its events as they are replayed after its end."""
        await self.http.post(f"{session}/turns", json={"text": text}, headers=headers)
        await self.http.get(f"{session}/turns/{number}/events")
        await self.ask(f"{name}: events", "GET", f"{session}/turns/{number}/events")
        await self.ask(f"{name}: turn", "GET", f"{session}/turns/{number}")


@asynccontextmanager
async def _serving(reveal):
    gates, asked = defaultdict(anyio.Event), set()

    def script(prompt):
        last = prompt.messages[-1]
        question = last.text.rpartition("\n")[2]
        if last.role == "tool":
            return ["Shipped"]
        if question == "Where is 42?":
            calls = [ToolCall(f"c{n}", "find_order", f'{{"number": {n}}}') for n in (42, 7)]
            return [Thought("Hm"), "Looking", *calls]
        if question in ERROR_KINDS:
            return ModelError("The provider's words", kind=question)
        if question == "Flaky" and question not in asked:
            asked.add(question)
            return ["Half", ModelError("Down", kind="unavailable")]
        if question.startswith("Hold"):
            return ["One", gates[question], " two"]
        if question.startswith("Break"):
            return ["One", gates[question], ModelError("Down", kind="unavailable")]
        return ["Fine"]

    agent = Agent(ScriptedModel(script), system="Be brief.", tools=[find_order])
    metrics = Metrics()
    chat = ChatApi(
        agent, identity=_identify, storage="memory://", reveal=reveal, observers=[metrics]
    )
    app = FastAPI()
    app.include_router(chat.router)
    app.include_router(chat.probes)
    app.include_router(operator_router(chat, metrics, operator=lambda: True))
    config = uvicorn.Config(app, log_config=None, log_level="critical", ws="none", lifespan="off")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url, key = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": "Bearer ann"}
        async with chat.lifespan(), anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            async with httpx.AsyncClient(
                base_url=url, headers=key, timeout=20, trust_env=False
            ) as http:
                yield _Client(http, gates)
            server.should_exit = True


async def _turns(client):
    ask, events = client.ask, f"{_CHAT}/turns/1/events"
    await client.turn("tools", "Where is 42?", 1)
    await ask("resumed", "GET", events, headers={"Last-Event-ID": "1.1.1.4.2"})
    await ask("resumed at the end", "GET", events, headers={"Last-Event-ID": "1.1.end"})
    await ask("resumed at nonsense", "GET", events, headers={"Last-Event-ID": "what"})

    await ask("started", "POST", f"{_CHAT}/turns", {"text": "Hold"})
    await ask("queued", "POST", f"{_CHAT}/turns", {"text": "Next"})
    await ask("busy", "POST", f"{_CHAT}/turns", {"text": "Now", "on_busy": "reject"})
    await ask("cancel", "POST", f"{_CHAT}/turns/3/cancel")
    await ask("live", "GET", f"{_CHAT}/turns/2/events", release="Hold")
    await ask("cancelled", "GET", f"{_CHAT}/turns/3/events")

    key = {"Idempotency-Key": "r1"}
    await client.turn("first attempt", "Flaky", 4, headers=key)
    await client.turn("second attempt", "Flaky", 4, headers=key)
    await ask("conflict", "POST", f"{_CHAT}/turns", {"text": "Other"}, key)


async def _sessions(client):
    ask = client.ask
    await ask("rename", "PATCH", _CHAT, {"title": "Orders"})
    await ask("sessions", "GET", "/api/v1/sessions")
    await ask("messages", "GET", f"{_CHAT}/messages")
    await ask("a page", "GET", f"{_CHAT}/messages?limit=1&before=3")
    await ask("summary", "GET", f"{_CHAT}/summary")
    await ask("preview", "POST", f"{_CHAT}/preview", {"text": "And now?"})
    await ask("search", "GET", "/api/v1/search?q=shipped")
    await ask("statistics", "GET", "/api/v1/operator/statistics")
    # Which tenants are still present depends on timing.
    client.facts[:] = [each for each in client.facts if "statistics.body.tenants" not in each]
    scrape = (await client.http.get("/metrics")).text
    client.facts += [f"metric {each}" for each in re.findall(r"# TYPE (.*)", scrape)]
    await ask("no such turn", "GET", f"{_CHAT}/turns/99")
    await ask("unknown field", "POST", f"{_CHAT}/turns", {"text": "Hi", "colour": "red"})
    await ask("blank question", "POST", f"{_CHAT}/turns", {"text": " "})
    await ask("wrong key", "GET", "/api/v1/sessions", headers={"Authorization": "Bearer bob"})
    await ask("delete", "DELETE", _CHAT)
    await ask("delete again", "DELETE", _CHAT)
    await ask("health", "GET", "/health")
    await ask("ready", "GET", "/ready")


async def _stock_clients(client):
    def asking(text, **fields):
        return {"model": "any", "messages": [{"role": "user", "content": text}], **fields}

    ask, stored = client.ask, {"X-Conversation-Id": "other"}
    await ask("models", "GET", "/v1/models")
    await ask("openai", "POST", _OPENAI, asking("Hi"))
    await ask("openai stored", "POST", _OPENAI, asking("Where is 42?"), stored)
    streamed = asking("Hold 2", stream=True, stream_options={"include_usage": True})
    await ask("openai stream", "POST", _OPENAI, streamed, release="Hold 2")
    await ask("openai cut", "POST", _OPENAI, asking("Break", stream=True), release="Break")
    await ask("openai no messages", "POST", _OPENAI, {"model": "any"})
    for kind in ERROR_KINDS:
        await ask(f"openai {kind}", "POST", _OPENAI, asking(kind))
    await ask("gateway", "POST", _GATEWAY, {"query": "Hold 3"}, release="Hold 3")
    await ask("gateway cut", "POST", _GATEWAY, {"query": "Break 2"}, release="Break 2")
    await ask("gateway failed", "POST", _GATEWAY, {"query": "timeout", "session_id": "third"})
    await ask("their sessions", "GET", "/api/v1/sessions")


async def current():
    async with _serving(["system", "tools", "reasoning"]) as client:
        await _turns(client)
        await _sessions(client)
        await _stock_clients(client)
    async with _serving([]) as discreet:
        await discreet.turn("unrevealed", "Where is 42?", 1)
        await discreet.ask("unrevealed: messages", "GET", f"{_CHAT}/messages")
    return client.facts + discreet.facts


if __name__ == "__main__":
    print(*anyio.run(current), sep="\n")
