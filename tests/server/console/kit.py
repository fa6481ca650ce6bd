"""Opens the console in a real browser, against a real server on loopback."""

from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import httpx
from fastapi import FastAPI, Request
from playwright.async_api import expect

from runtime import Agent, Limits
from runtime.server import ChatApi, Metrics, console_router, operator_router
from runtime.server.keys import Keys
from tests.server.kit import listening

ANN = ("acme", "ann")
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'
KEYS = Keys(["ann=acme:ann", "bob=acme:bob"], "operator")
PATIENCE = 20_000

expect.set_options(timeout=PATIENCE)


async def is_operator(request: Request):
    return request.headers.get("authorization") == "Bearer operator"


class Network:
    """Carries the browser's connections to the server."""

    def __init__(self, port):
        self._port = port
        self.feeds = []

    def silence_feeds(self):
        """The open feeds deliver nothing more, and do not close."""
        for feed in self.feeds:
            feed.is_silent = True

    def cut_feeds(self):
        for feed in self.feeds:
            feed.scope.cancel()

    async def carry(self, client):
        link = SimpleNamespace(is_silent=False)

        async def copy(source, target):
            with suppress(anyio.BrokenResourceError):
                async for data in source:
                    if data.startswith(b"GET /chat/api/v1/feed"):
                        self.feeds.append(link)
                    if not link.is_silent:
                        await target.send(data)
            link.scope.cancel()

        async with client, await anyio.connect_tcp("127.0.0.1", self._port) as server:
            async with anyio.create_task_group() as tasks:
                link.scope = tasks.cancel_scope
                tasks.start_soon(copy, client, server)
                tasks.start_soon(copy, server, client)
            self.feeds = [each for each in self.feeds if each is not link]


@asynccontextmanager
async def serving(agent, limits=None, identity=KEYS.identify, **options):
    """A host that mounts everything under a prefix."""
    metrics = Metrics()
    chat = ChatApi(
        Agent(agent) if hasattr(agent, "render") else agent,
        **{"storage": "memory://", **options},
        identity=identity,
        limits=limits or Limits(shutdown_grace=0),
        reveal=["system", "tools", "reasoning"],
        client_instructions=False,
        observers=[metrics],
    )
    app = FastAPI(lifespan=chat.lifespan)
    app.include_router(chat.router, prefix="/chat")
    app.include_router(console_router(), prefix="/chat")
    app.include_router(operator_router(chat, metrics, operator=is_operator), prefix="/chat")
    async with (
        listening(app) as url,
        httpx.AsyncClient(base_url=f"{url}/chat", verify=False) as http,
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as tasks,
    ):
        await http.get("/console")
        network = Network(httpx.URL(url).port)
        tasks.start_soon(listener.serve, network.carry)
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{port}/chat", rt=chat.runtime, network=network, http=http
        )
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def opened(browser, agent, *, key="ann", limits=None, host=None, **options):
    """Give a signed-in page. On leaving, check that it broke no rule and raised nothing."""
    async with (
        serving(agent, limits, **(host or {})) as server,
        await browser.new_context(**options) as context,
    ):
        context.set_default_timeout(PATIENCE)
        faults = []
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda sent: server.url in sent.url or faults.append(sent.url))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        await context.clock.install()  # It runs as usual until a test moves it on.
        page = await context.new_page()
        page.network = server.network
        await page.goto(f"{server.url}/console")
        if key:
            await sign_in(page, key)
        yield page, server.rt
        assert faults == []


async def sign_in(page, key):
    await expect(page.get_by_label("Key")).to_be_focused()
    await page.get_by_label("Key").fill(key)
    await page.keyboard.press("Enter")


async def visit(page, conversation):
    await expect(box(page)).to_be_visible()
    await page.evaluate("(c) => location.hash = new URLSearchParams({c})", conversation)
    await expect(page.locator(".message").first).to_be_attached()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(within):
    return within.get_by_role("textbox", name="Message")


async def say(within, text):
    await box(within).fill(text)
    await expect(button(within, "Send")).to_be_enabled()
    await box(within).press("Enter")


async def shows(within, *texts):
    await expect(within.locator(".message")).to_have_text(list(texts))


async def has_ended(within):
    await expect(within.locator(".turn").last).to_have_attribute("aria-busy", "false")
    await expect(within.locator(".turn [aria-busy=true]")).to_have_count(0)


def exchange(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
