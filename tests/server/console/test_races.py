"""What a user does while a request is on its way, or while the page changes under their hands."""

import anyio
import pytest
from playwright.async_api import expect

from runtime.testing import ScriptedModel, ToolCall
from tests.server.console.kit import (
    ANN,
    box,
    button,
    exchange,
    has_ended,
    opened,
    say,
    shows,
    visit,
)
from tests.server.frontends.kit import Shop

pytestmark = pytest.mark.anyio

TWO_REFUNDS = [[Shop.REFUND, ToolCall("d", "refund", '{"amount": 900}')], "Done."]


async def hold(page, pattern):
    """Keep matching requests from the server until the returned event is set."""
    release = anyio.Event()

    async def wait(route):
        await release.wait()
        await route.continue_()

    await page.route(pattern, wait)
    return release


def row(page, name):
    return page.locator(".session", has_text=name)


async def store(rt, *names):
    for name in names:
        await rt.scope(*ANN).session(name).append(exchange(f"In {name}", "Yes"))


async def test_a_question_leaves_the_box_of_a_pane_that_was_reopened_on_its_way(browser):
    async with opened(browser, ScriptedModel("Hello")) as (page, rt):
        await store(rt, "first", "second")
        await visit(page, "first")
        release = await hold(page, "**/turns")
        await say(page, "Hi")
        await row(page, "second").click()
        await row(page, "first").click()
        await box(page).fill("Hi, and more")
        release.set()
        for _ in ("live", "stored"):
            await shows(page, "In first", "Yes", "Hi", "Hello")
            await expect(box(page)).to_have_value(", and more")
            await page.reload()


async def test_a_conversation_that_is_left_while_it_loads_is_not_taken_for_a_new_one(browser):
    async with opened(browser, ScriptedModel()) as (page, rt):
        await store(rt, "first", "second")
        await visit(page, "first")
        await box(page).fill("A draft")
        await row(page, "second").click()
        release = await hold(page, "**/first/messages?*")
        await row(page, "first").click()
        await row(page, "second").click()
        release.set()
        await button(page, "New conversation").click()
        await expect(page.locator(".pane h2")).to_have_text("New conversation")


async def test_a_conversation_that_could_not_be_read_loads_when_the_server_is_back(browser):
    async with opened(browser, ScriptedModel()) as (page, rt):
        await store(rt, "first")
        await page.route("**/first/messages?*", lambda route: route.abort())
        await row(page, "first").click()
        await expect(button(page.locator(".pane"), "Try again")).to_be_visible()
        await page.unroute("**/first/messages?*")
        await page.evaluate("dispatchEvent(new Event('online'))")
        await shows(page, "In first", "Yes")
        await expect(page.locator(".notice[role=alert]")).to_be_empty()


async def test_a_draft_too_large_for_the_tabs_storage_breaks_nothing(browser):
    async with opened(browser, ScriptedModel("Hello")) as (page, _):
        await expect(box(page)).to_be_visible()
        await page.evaluate("""() => {
            for (let size = 2 ** 23; size >= 1; size /= 2)
                try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
        }""")
        await say(page, "Hi " * 100)
        await expect(page.locator(".message.assistant")).to_have_text("Hello")


async def test_a_row_keeps_the_focus_when_its_conversation_changes_and_moves(browser):
    async with opened(browser, ScriptedModel()) as (page, rt):
        await store(rt, "first", "second")
        await expect(page.locator(".session span")).to_have_text(["second", "first"])
        await row(page, "first").focus()
        await store(rt, "first")
        await expect(page.locator(".session").first).to_contain_text("first2 turns")
        await expect(row(page, "first")).to_be_focused()


async def test_a_double_click_does_not_approve_the_call_that_moves_under_it(browser):
    shop = Shop(TWO_REFUNDS)
    async with opened(browser, shop.agent) as (page, _):
        await say(page, "Refund both")
        await button(page, "Approve").first.click()
        await expect(button(page, "Approve")).to_have_count(1)
        await button(page, "Approve").hover()
        await page.mouse.down(click_count=2)
        await page.mouse.up(click_count=2)
        assert not await page.locator(".waiting .card").evaluate("(card) => card.inert")
        await button(page, "Deny").click()
        await shows(page, "Refund both", "Done.")
        assert shop.refunds == [5]


async def test_decisions_leave_a_keyboard_user_their_place(browser):
    async with opened(browser, Shop(TWO_REFUNDS).agent) as (page, rt):
        await say(page, "Refund both")
        await button(page, "Approve").nth(1).focus()
        waiting = await anext(rt.waiting_turns("acme"))
        turn = await rt.scope(*ANN).session(waiting.key.conversation).turn(1)
        await turn.deny(waiting.calls[0].id)
        await expect(button(page, "Approve")).to_have_count(1)
        await expect(button(page, "Approve")).to_be_focused()
        await page.keyboard.press("Enter")
        await has_ended(page)
        await expect(box(page)).to_be_focused()


@pytest.mark.parametrize(
    ("first", "shown"),
    [("One ", "One two"), ("One\n", "One\ntwo"), ("```\nOne \n", "One \ntwo")],
)
async def test_new_text_keeps_its_distance_from_what_was_parsed(browser, first, shown):
    more = anyio.Event()
    async with opened(browser, ScriptedModel([[first, more, "two"]])) as (page, _):
        reply = page.locator(".message.assistant")
        await say(page, "Count")
        await expect(reply).to_have_attribute("aria-busy", "false")
        release = await hold(page, "**/markdown")
        more.set()
        await expect(reply).to_contain_text("two")
        assert await reply.text_content() == shown
        release.set()
        await has_ended(page)
