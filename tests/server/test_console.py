"""The console, in real Chromium, against a real server on loopback."""

import json
import os
import re
import shutil
import socket
from contextlib import asynccontextmanager, nullcontext

import anyio
import pytest
import uvicorn
from fastapi import FastAPI, Request
from playwright.async_api import async_playwright, expect

from runtime import Agent, Limits, ModelError, Recall, SlidingWindow, Tool
from runtime.server import ChatApi, Metrics, console_router, operator_router
from runtime.server.keys import Keys
from runtime.testing import ScriptedModel, Thought, ToolCall

pytestmark = pytest.mark.anyio

ANN = ("acme", "ann")
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # Playwright runs on no other.


@pytest.fixture(scope="module")
async def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("There is no Chromium on PATH. Install it to test the console.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        await browser.close()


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


async def test_a_reload_in_mid_reply_carries_on(browser):
    go_on = anyio.Event()
    model = ScriptedModel(["Hello.", ["Once upon", go_on, " a time."]])
    async with opened(browser, Agent(model)) as (page, _):
        await say(page, "Hi")
        await say(page, "A story")
        await shows(page, "Hi", "Hello.", "A story", "Once upon")
        await box(page).fill("A draft")

        await page.reload()
        await shows(page, "Hi", "Hello.", "A story", "Once upon")
        await expect(button(page, "Stop")).to_be_visible()
        go_on.set()
        await shows(page, "Hi", "Hello.", "A story", "Once upon a time.")
        await expect(box(page)).to_have_value("A draft")
        await expect(button(page, "Send")).to_be_enabled()


async def test_a_dropped_stream_resumes_with_no_gap_or_repeat(browser):
    async def cut_after_first_event(route):
        whole = await (await route.fetch()).text()
        first = re.match(r".*?data:.*?\r?\n\r?\n", whole, re.DOTALL)[0]
        await route.fulfill(body=first + "event: text\ndata: {", content_type="text/event-stream")

    async with opened(browser, Agent(ScriptedModel([["One", " two"]]))) as (page, _):
        await page.route("**/events", cut_after_first_event, times=1)
        await say(page, "Count")
        await expect(page.locator(".turn")).to_have_attribute("aria-busy", "false")
        await shows(page, "Count", "One two")


async def test_a_restart_discards_the_text_that_was_cut_off(browser):
    cut = (
        'id: 1.0.1.4.0\nevent: text\ndata: {"text":"Lost","attempt":0}\n\n'
        'id: 1.1.0.1.0\nevent: restart\ndata: {"attempt":1}\n\n'
    )
    async with opened(browser, Agent(ScriptedModel(["Kept"]))) as (page, _):
        await page.route(
            "**/events", lambda r: r.fulfill(body=cut, content_type="text/event-stream"), times=1
        )
        await say(page, "Hi")
        await expect(page.locator(".turn")).to_have_attribute("aria-busy", "false")
        await shows(page, "Hi", "Kept")


async def test_a_waiting_turn_says_so_until_it_is_decided(browser):
    model = ScriptedModel([ToolCall("c1", "pick", "{}"), "Booked."])
    agent = Agent(model, tools=[Tool.from_schema("pick", "Ask.", {"type": "object"})])
    async with opened(browser, agent) as (page, rt):
        await say(page, "Book")
        for _ in ("live", "stored"):
            await expect(page.locator(".turn .waiting")).to_contain_text("pick")
            await page.reload()
        waiting = await anext(rt.waiting_turns("acme"))
        turn = await rt.scope(*ANN).session(waiting.key.conversation).turn(1)
        await turn.answer(waiting.calls[0].id, "Monday")
        await shows(page, "Book", "Booked.")
        await expect(page.locator(".turn .waiting")).to_have_count(0)


async def test_markup_stays_text_everywhere(browser):
    def echo(text: str) -> str:
        return text

    call = ToolCall("c1", "echo", json.dumps({"text": MARKUP}))
    model = ScriptedModel([[Thought(MARKUP), call], MARKUP])
    async with opened(browser, Agent(model, tools=[echo])) as (page, _):
        await say(page, MARKUP)
        await shows(page, MARKUP, MARKUP)
        await button(page, "Rename").click()
        await page.get_by_label("Title").fill(MARKUP)
        await page.keyboard.press("Enter")
        for _ in ("live", "stored"):
            await expect(page.locator(".session span, .pane h2")).to_have_text([MARKUP] * 2)
            await shows(page, MARKUP, MARKUP)
            await expect(page.locator(".turn pre")).to_have_text([MARKUP, call.arguments, MARKUP])
            await button(page, "Inspect the prompt").click()
            await expect(page.locator(".verdicts p").first).to_have_text(MARKUP)
            assert await page.locator("#chat img, #chat script, #chat p b").count() == 0
            assert await page.evaluate("window.ran") is None
            await page.reload()


async def test_the_page_cannot_parse_a_string_as_markup(browser):
    async with opened(browser, Agent(ScriptedModel())) as (page, _):
        attempt = "try { document.body.innerHTML = '<b>x</b>' } catch (error) { error.name }"
        assert await page.evaluate(attempt) == "TypeError"


async def test_side_by_side_one_reply_stops_and_the_other_goes_on(browser):
    go_on = anyio.Event()
    model = ScriptedModel([["Left", anyio.Event()], ["Right", go_on, " on."]])
    async with opened(browser, Agent(model)) as (page, _):
        left, right = page.locator(".pane").nth(0), page.locator(".pane").nth(1)
        await say(left, "One")
        await shows(left, "One", "Left")
        await button(page, "New conversation beside").click()
        await say(right, "Two")
        await shows(right, "Two", "Right")

        await button(left, "Stop").click()
        await expect(left.locator(".ending")).to_have_text("Stopped.")
        go_on.set()
        await page.reload()
        await shows(left, "One", "Left")
        await shows(right, "Two", "Right on.")


async def test_delete_asks_first(browser):
    async with opened(browser, Agent(ScriptedModel())) as (page, rt):
        await say(page, "Hi")
        await button(page, "Delete").click()
        await page.keyboard.press("Escape")
        assert len(await rt.scope(*ANN).sessions()) == 1

        await button(page, "Delete").click()
        await button(page.get_by_role("dialog"), "Delete").click()
        await expect(page.get_by_text("No conversations yet.")).to_be_visible()
        await expect(page.get_by_text("Start a conversation")).to_be_visible()
        assert await rt.scope(*ANN).sessions() == []


async def test_a_phone_pages_history_and_sees_why_messages_are_left_out(browser):
    agent = Agent(ScriptedModel(), memory=SlidingWindow(3))
    async with opened(browser, agent, viewport={"width": 360, "height": 640}) as (page, rt):
        texts = [f"{role} {n}" for n in range(25) for role in ("user", "assistant")]
        chat = rt.scope(*ANN).session("订单 #1?")
        await chat.append([{"role": text.split()[0], "content": text} for text in texts])
        await expect(box(page)).to_be_visible()
        await page.reload()
        await button(page, "Conversations").click()
        await page.get_by_text("订单 #1?").click()
        await shows(page, *texts[10:])
        await expect(page.locator(".message").last).to_be_in_viewport()
        await button(page, "Show older messages").click()
        await shows(page, *texts)
        await expect(page.get_by_text("user 5", exact=True)).to_be_in_viewport()
        await expect(button(page, "Show older messages")).to_be_hidden()

        await button(page, "Inspect the prompt").click()
        kept = page.locator(".in .badge")
        await expect(kept).to_have_text(["Word for word", "Word for word", "The question"])
        await expect(page.locator(".out .badge").last).to_have_text("Outside the window · gate 5")
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_a_search_shows_text_and_a_click_goes_to_the_message(browser):
    async with opened(browser, Agent(ScriptedModel("Noted."))) as (page, rt):
        texts = [f"{role} {n}" for n in range(230) for role in ("user", "assistant")]
        texts[7] = f"assistant locker {MARKUP}"
        old = rt.scope(*ANN).session("old")
        await old.append([{"role": text.split()[0], "content": text} for text in texts])
        query, found = page.get_by_role("searchbox"), page.locator(".found")
        await query.fill("lockers")
        await expect(page.locator(".hit span")).to_have_text([texts[7]])
        assert await page.locator("#hits img, #hits script, #hits b").count() == 0
        await page.locator(".hit").dblclick()
        await expect(found).to_have_text(texts[7])
        await expect(found).to_be_in_viewport()
        await shows(page, *texts[4:])

        await old.send("From another client")
        await query.fill("another")
        await page.locator(".hit", has_text="another").click()
        await expect(found).to_have_text("From another client")
        await expect(found).to_be_in_viewport()

        await button(page, "Delete").click()
        await button(page.get_by_role("dialog"), "Delete").click()
        await expect(page.get_by_text("No message matches.")).to_be_visible()
        await query.fill("")
        await expect(page.get_by_text("No conversations yet.")).to_be_visible()


async def test_the_inspector_explains_recall_and_shows_a_reason_it_does_not_know(browser):
    async def rename_reason(route):
        body = await (await route.fetch()).text()
        await route.fulfill(body=body.replace('"question"', '"brand_new"'))

    agent = Agent(ScriptedModel(lambda _: "Noted."), memory=SlidingWindow(1), recall=Recall())
    async with opened(browser, agent) as (page, _):
        await page.route("**/preview", rename_reason)
        await say(page, "My locker is 4417")
        await shows(page, "My locker is 4417", "Noted.")
        await box(page).fill("Which locker?")
        await button(page, "Inspect the prompt").click()
        await expect(page.locator(".in .badge")).to_have_text(
            ["Recalled: its words match", "Next to a recalled message", "brand new"]
        )


async def test_enter_does_not_send_during_composition_or_with_shift(browser):
    async with opened(browser, Agent(ScriptedModel("好"))) as (page, _):
        await box(page).fill("你")
        await expect(button(page, "Send")).to_be_enabled()
        await box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
        await box(page).dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
        await box(page).press("Shift+Enter")
        await page.keyboard.insert_text("好")
        await page.keyboard.press("Enter")
        await shows(page, "你\n好", "好")


async def test_sending_again_after_a_lost_answer_makes_one_turn(browser):
    async def lose_answer(route):
        await route.fetch()
        await route.abort()

    async with opened(browser, Agent(ScriptedModel("Hello."))) as (page, rt):
        await page.route("**/turns", lose_answer, times=1)
        await say(page, "Hi")
        await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await button(page, "Send").click()
        await shows(page, "Hi", "Hello.")
        assert [each.turns for each in await rt.scope(*ANN).sessions()] == [1]


async def test_a_wrong_key_and_a_failed_reply_are_explained(browser):
    model = ScriptedModel([ModelError("Down.", kind="unavailable")])
    async with opened(browser, Agent(model), key="wrong") as (page, _):
        await expect(page.get_by_role("alert")).to_have_text("The server does not know this key.")
        await sign_in(page, "ann")
        await say(page, "Hi")
        await expect(page.locator(".ending")).to_contain_text("The model is unavailable")
        await expect(button(page, "Operator")).to_be_hidden()
        await button(page, "Sign out").click()
        await expect(page.get_by_label("Key")).to_be_visible()


async def test_the_operator_sees_slots_and_queues_change(browser):
    go_on = anyio.Event()
    agent, limits = Agent(ScriptedModel(lambda _: [go_on, "Done."])), Limits(max_concurrency=1)
    async with opened(browser, agent, key="operator", limits=limits) as (page, rt):
        await button(page, "Operator").click()
        slots, queues = page.locator(".legend").nth(0), page.locator(".legend").nth(1)
        await expect(slots.locator("b")).to_have_text("0")
        for number in range(3):
            await rt.scope(MARKUP, "u1").session(f"chat-{number}").start("Hi")
        await expect(queues.locator("span, b")).to_have_text([MARKUP, "2"])
        await expect(slots.locator("b")).to_have_text("1")
        go_on.set()
