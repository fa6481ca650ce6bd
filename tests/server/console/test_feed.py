"""The console's one live connection, and what it does when that fails."""

import anyio
import pytest
from playwright.async_api import expect

from runtime.storage.writes import End
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, once
from tests.server.console.kit import ANN, box, button, has_ended, opened, say, shows, visit

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("fault", ["cut", "silent"])
async def test_a_reply_resumes_with_no_gap_or_repeat(browser, fault):
    go_on = anyio.Event()
    async with opened(browser, ScriptedModel([["One", go_on, " two"]])) as (page, _):
        await say(page, "Count")
        await shows(page, "Count", "One")
        page.network.silence_feeds()
        go_on.set()
        if fault == "cut":
            page.network.cut_feeds()
        else:
            await page.clock.fast_forward(36_000)
        await has_ended(page)
        await shows(page, "Count", "One two")
        await expect(page.get_by_text("Reconnecting")).to_be_hidden()


@pytest.mark.parametrize("fault", ["silent", "offline"])
async def test_stop_takes_effect_whatever_the_network_does(browser, fault):
    async with opened(browser, ScriptedModel([["One", anyio.Event()]])) as (page, _):
        await say(page, "Count")
        await shows(page, "Count", "One")
        page.network.silence_feeds()
        if fault == "offline":
            await page.context.set_offline(True)
            async with page.expect_event("requestfailed", lambda sent: "/cancel" in sent.url):
                await button(page, "Stop").click()
            await page.context.set_offline(False)
        else:
            await button(page, "Stop").click()
        await expect(page.locator(".ending")).to_have_text("Stopped.")


async def test_eight_replies_in_two_tabs_stream_on_two_connections_and_can_be_stopped(browser):
    async with opened(browser, ScriptedModel(lambda _: ["One", anyio.Event()])) as (page, _):
        await expect(box(page)).to_be_visible()
        async with page.expect_popup() as opening:
            await page.evaluate("open(location.pathname)")
        for tab in (page, await opening.value):
            for number in range(4):
                if number:
                    await button(tab, "New conversation beside").click()
                await say(tab.locator(".pane").nth(number), "Count")
            await shows(tab, *["Count", "One"] * 4)
        assert len(page.network.feeds) == 2
        await button(page, "Stop").first.click()
        await expect(page.locator(".ending")).to_have_text(["Stopped."])


async def test_a_restart_discards_the_text_that_was_cut_off(browser):
    storage, go_on = FlakyStorage(), anyio.Event()
    storage.fail = once(End)
    model, host = ScriptedModel([["Lost", go_on], "Kept"]), {"storage": storage, "resume": True}
    async with opened(browser, model, host=host) as (page, _):
        await say(page, "Hi")
        await shows(page, "Hi", "Lost")
        go_on.set()
        await shows(page, "Hi", "Kept")


@pytest.mark.parametrize("reloads", [False, True])
async def test_sending_again_after_a_lost_answer_makes_one_turn_with_a_title(browser, reloads):
    async def lose_answer(route):
        await route.fetch()
        await route.abort()

    async with opened(browser, ScriptedModel("Hello.")) as (page, rt):
        await page.route("**/turns", lose_answer, times=1)
        await say(page, "Hi")
        await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        if reloads:
            await page.reload()
        await has_ended(page)
        await button(page, "Send").click()
        await expect(page.locator(".session span")).to_have_text("Hi")
        await expect(box(page)).to_have_value("")
        await shows(page, "Hi", "Hello.")
        assert [each.turns for each in await rt.scope(*ANN).sessions()] == [1]


async def test_what_others_do_appears_at_once_with_their_names(browser):
    async with opened(browser, ScriptedModel(["A", "B", "C"])) as (page, rt):
        chat = rt.scope(*ANN).session("group")
        await chat.send("One", author="Dana")
        await visit(page, "Group")
        await chat.append([{"role": "user", "content": "Two"}], author="Lee")
        await shows(page, "One", "A", "Two")
        await has_ended(page)
        await chat.append([{"role": "assistant", "content": "I am here."}], author="Sam")
        await chat.rename("Our trip")
        for _ in ("live", "stored"):
            await shows(page, "One", "A", "Two", "I am here.")
            await expect(page.locator(".author")).to_have_text(["Dana", "Lee", "Sam"])
            await expect(page.locator(".session span, .pane h2")).to_have_text(["Our trip"] * 2)
            await page.reload()
        await shows(page, "One", "A", "Two", "I am here.")
        await chat.send("Uno", replace=1)
        await shows(page, "Uno", "B")


async def test_a_conversation_that_is_deleted_elsewhere_says_so(browser):
    async with opened(browser, ScriptedModel([["One", anyio.Event()], "New."])) as (page, rt):
        await say(page, "Count")
        await shows(page, "Count", "One")
        await expect(page.locator(".session span")).to_have_text("Count")
        (listed,) = await rt.scope(*ANN).sessions()
        await rt.scope(*ANN).session(listed.key.conversation).delete()
        await expect(page.get_by_role("alert")).to_have_text("This conversation was deleted.")
        await expect(page.locator(".turn, .session")).to_have_count(0)
        await say(page, "Again")
        await shows(page, "Again", "New.")
