"""A ChatApi on a real socket: on uvicorn under asyncio, and on hypercorn under trio."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import httpx
import hypercorn.trio
import sniffio
import uvicorn
from fastapi import FastAPI

from runtime import Agent
from runtime.server import ChatApi
from runtime.server.keys import Keys

KEYS = Keys(["ann=acme:ann", "bob=acme:bob", "eve=rival:ann"], None)
CHAT = "/api/v1/sessions/chat"
GATEWAY = "/api/v1/chat/stream"
COMPLETIONS = "/v1/chat/completions"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def asking(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def make_app(model, **options):
    agent = Agent(model) if hasattr(model, "render") else model
    chat = ChatApi(agent, **{"identity": KEYS.identify, "storage": "memory://", **options})
    app = FastAPI(lifespan=chat.lifespan)
    app.include_router(chat.router)
    app.include_router(chat.probes)
    return app, chat


@asynccontextmanager
async def listening(app):
    listener, stop = socket.create_server(("127.0.0.1", 0)), anyio.Event()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="on"))
    async with anyio.create_task_group() as tasks:
        if sniffio.current_async_library() == "trio":
            config = hypercorn.Config.from_mapping(bind=f"fd://{listener.detach()}", errorlog=None)
            tasks.start_soon(partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait))
        else:
            tasks.start_soon(server.serve, [listener])
        failure = None
        try:
            yield url
        except Exception as error:
            failure = error  # Raised once the server has stopped, or its sockets would stay open.
        finally:
            server.should_exit = True
            stop.set()
    if failure:
        raise failure


@asynccontextmanager
async def serving(model, **options):
    app, chat = make_app(model, **options)
    async with (
        listening(app) as url,
        httpx.AsyncClient(base_url=url, headers=bearer("ann"), timeout=20, verify=False) as http,
    ):
        await http.get("/ready")
        session = chat.runtime.scope("acme", "ann").session
        yield SimpleNamespace(app=app, chat=chat, url=url, http=http, session=session)


def parse_events(text):
    """The whole events in `text`, each with `id`, `name` and `data`."""
    found = re.findall(r"id: (.*)\nevent: (.*)\ndata: (.*)\n\n", text)
    return [SimpleNamespace(id=id, name=name, data=json.loads(data)) for id, name, data in found]


def text_of(events):
    return "".join(event.data["text"] for event in events if event.name == "text")


@asynccontextmanager
async def connection(server, method, path, body=None, headers=None):
    """Send a request on a bare socket, so that a test decides when to read and when to leave."""
    content = b"" if body is None else json.dumps(body).encode()
    fields = {"Host": "test", "Content-Type": "application/json", **bearer("ann")}
    fields |= headers or {}
    if "Transfer-Encoding" not in fields:
        fields.setdefault("Content-Length", len(content))
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    async with await anyio.connect_tcp("127.0.0.1", httpx.URL(server.url).port) as stream:
        await stream.send(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + content)
        yield stream


async def read_until(stream, part):
    text = ""
    while part not in text:
        text += (await stream.receive()).decode()
    return text


@contextmanager
def serve_command(folder, *arguments, env=None):
    """Run `serve` in its own process. Its output goes to the file `log`."""
    log = folder / f"serve-{time.monotonic_ns()}.log"
    command = [sys.executable, "-m", "runtime", "serve", "--port", "0", *arguments]
    with log.open("w") as out:
        process = subprocess.Popen(
            command, cwd=folder, stdout=out, stderr=out, env={**os.environ, **(env or {})}
        )
    try:
        while "startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        url = re.search(r"Serving on (\S+)", log.read_text())[1]
        transport = httpx.HTTPTransport(retries=5, verify=False)
        with httpx.Client(
            base_url=url, headers=bearer("ann"), timeout=20, transport=transport
        ) as http:
            yield SimpleNamespace(process=process, http=http, url=url, log=log)
    finally:
        process.terminate()
        process.wait(30)
