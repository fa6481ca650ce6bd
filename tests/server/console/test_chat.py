import json
import re

import anyio
import pytest
from playwright.async_api import expect

from runtime import Agent, ModelError, SlidingWindow, Tool
from runtime.testing import ScriptedModel, Thought, ToolCall
from tests.server.console.kit import ANN, MARKUP, box, button, opened, say, shows, sign_in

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
