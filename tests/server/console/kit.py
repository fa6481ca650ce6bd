"""Opens the console in a real browser, against a real server on loopback."""

import socket
from contextlib import asynccontextmanager, nullcontext

import anyio
import uvicorn
from fastapi import FastAPI, Request
from playwright.async_api import expect

from runtime import Limits
from runtime.server import ChatApi, Metrics, console_router, operator_router
from runtime.server.keys import Keys

ANN = ("acme", "ann")
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'


async def is_operator(request: Request):
    return request.headers.get("authorization") == "Bearer operator"


@asynccontextmanager
async def serving(agent, limits):
    """A host that mounts everything under a prefix."""
    keys, metrics = Keys(["ann=acme:ann"], "operator"), Metrics()
    chat = ChatApi(
        agent,
        identity=keys.identify,
        storage="memory://",
        limits=limits or Limits(shutdown_grace=0),
        reveal=["system", "tools", "reasoning"],
        observers=[metrics],
    )
    app = FastAPI()
    app.include_router(chat.router, prefix="/chat")
    app.include_router(console_router(), prefix="/chat")
    app.include_router(operator_router(chat, metrics, operator=is_operator), prefix="/chat")
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat"
        async with chat.lifespan(), anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            try:
                yield url, chat.runtime
            finally:
                server.should_exit = True


@asynccontextmanager
async def opened(browser, agent, *, key="ann", limits=None, **options):
    """Give a signed-in page. On leaving, check that it broke no rule and raised nothing."""
    async with serving(agent, limits) as (url, rt), await browser.new_context(**options) as context:
        context.set_default_timeout(10_000)
        page = await context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        await page.goto(f"{url}/console")
        await sign_in(page, key)
        yield page, rt
        assert faults == []


async def sign_in(page, key):
    await page.get_by_label("Key").fill(key)
    await page.keyboard.press("Enter")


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
