import json
import re
from dataclasses import replace

import anyio
import pytest
from playwright.async_api import expect

from runtime import Agent, Limits, ModelError, SlidingWindow
from runtime.testing import ScriptedModel, Thought, ToolCall
from tests.server.console.kit import (
    ANN,
    MARKUP,
    box,
    button,
    exchange,
    has_ended,
    opened,
    say,
    shows,
)

pytestmark = pytest.mark.anyio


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


async def test_markup_stays_text_everywhere(browser):
    def echo(text: str) -> str:
        return text

    call = ToolCall("c1", "echo", json.dumps({"text": MARKUP}))
    model = ScriptedModel([[Thought(MARKUP), call], MARKUP])
    async with opened(browser, Agent(model, tools=[echo])) as (page, _):
        await say(page, MARKUP)
        await shows(page, MARKUP, MARKUP)
        await expect(page.locator(".session span")).to_contain_text("<img")
        await button(page, "Rename").click()
        await page.get_by_label("Title").fill(MARKUP)
        await page.keyboard.press("Enter")
        for _ in ("live", "stored"):
            await expect(page.locator(".session span, .pane h2")).to_have_text([MARKUP] * 2)
            await shows(page, MARKUP, MARKUP)
            await expect(page.locator(".turn pre")).to_have_text([MARKUP, call.arguments, MARKUP])
            await button(page, "Inspect the prompt").click()
            await expect(page.locator(".verdicts p").last).to_have_text(MARKUP)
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
        await expect(kept).to_have_text(["The question", "Word for word", "Word for word"])
        await expect(page.locator(".out .badge").last).to_have_text("Outside the window · gate 5")
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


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


async def test_a_failed_reply_gives_its_reason_after_a_reload_and_can_be_retried(browser):
    model = ScriptedModel([ModelError("A secret.", kind="auth"), "Hello."])
    async with opened(browser, model) as (page, _):
        await say(page, "Hi")
        for _ in ("live", "stored"):
            await expect(page.locator(".ending")).to_contain_text("refused this server's key")
            await page.reload()
        await button(page, "Retry").click()
        await shows(page, "Hi", "Hello.")
        await expect(page.locator(".ending")).to_have_count(0)


async def test_a_reply_that_the_token_limit_cut_is_marked(browser):
    class Cut(ScriptedModel):
        async def run(self, *arguments):
            return replace(await super().run(*arguments), finish_reason="length")

    async with opened(browser, Cut("Once upon")) as (page, _):
        await say(page, "A story")
        for _ in ("live", "stored"):
            await expect(page.locator(".ending")).to_contain_text("token limit")
            await page.reload()


async def test_a_double_click_on_send_stops_nothing(browser):
    go_on = anyio.Event()
    async with opened(browser, ScriptedModel([["One", go_on, " two"]])) as (page, _):
        stops = []
        page.on("request", lambda sent: sent.url.endswith("/cancel") and stops.append(sent))
        await box(page).fill("Count")
        await button(page, "Send").click()
        await expect(button(page, "Stop")).to_be_visible()
        await page.mouse.down(click_count=2)
        await page.mouse.up(click_count=2)
        go_on.set()
        await has_ended(page)
        await shows(page, "Count", "One two")
        assert stops == []


async def test_a_new_conversation_keeps_its_draft_while_another_is_open(browser):
    async with opened(browser, ScriptedModel()) as (page, rt):
        await rt.scope(*ANN).session("old").send("Hi")
        await box(page).fill("A draft")
        await page.locator(".session").click()
        await shows(page, "Hi", "You said: Hi")
        await button(page, "New conversation").click()
        await expect(box(page)).to_have_value("A draft")


async def test_a_conversation_past_the_first_page_has_its_title(browser):
    async with opened(browser, ScriptedModel()) as (page, rt):
        old = rt.scope(*ANN).session("old")
        await old.append(exchange("My locker"))
        await old.rename("The title")
        for number in range(55):
            await rt.scope(*ANN).session(f"new-{number}").append(exchange("Hi"))
        await page.reload()
        await expect(page.locator(".session")).to_have_count(50)
        await page.get_by_role("searchbox").fill("locker")
        await page.locator(".hit", has_text="The title").click()
        for _ in ("by search", "by reload"):
            await expect(page.locator(".pane h2")).to_have_text("The title")
            await page.reload()


async def test_a_title_of_spaces_is_refused(browser):
    async with opened(browser, ScriptedModel()) as (page, _):
        await say(page, "Hi")
        await expect(page.locator(".session span")).to_have_text("Hi")
        await button(page, "Rename").click()
        await page.get_by_label("Title").fill("   ")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_have_text("Enter a title.")
        await expect(page.locator(".pane h2")).to_have_text("Hi")


async def test_four_panes_fit_1280_pixels(browser):
    size = {"width": 1280, "height": 720}
    async with opened(browser, ScriptedModel(), viewport=size) as (page, _):
        for _ in range(3):
            await button(page, "New conversation beside").click()
        await expect(page.locator(".pane")).to_have_count(4)
        assert await page.locator("#panes").evaluate("(e) => e.scrollWidth - e.clientWidth") == 0


async def test_a_refusal_gives_the_user_no_advice_for_the_host(browser):
    limits = Limits(max_message_bytes=100, shutdown_grace=0)
    async with opened(browser, ScriptedModel(), limits=limits) as (page, _):
        await say(page, "word " * 30)
        await expect(page.get_by_role("alert")).to_have_text(re.compile(r"bytes\. Shorten it\.$"))
        await expect(box(page)).to_have_value("word " * 30)
