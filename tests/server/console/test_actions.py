"""Regenerating, editing, forking, files and decisions."""

import base64

import pytest
from playwright.async_api import expect

from runtime import Agent, Tool
from runtime.testing import ScriptedModel, ToolCall
from tests.server.console.kit import ANN, box, button, has_ended, opened, say, shows
from tests.server.frontends.kit import PNG_URL, Shop

pytestmark = pytest.mark.anyio

PNG = base64.b64decode(PNG_URL.partition(",")[2])
PASTE = """(box, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([Uint8Array.from(bytes)], "dot.png", {type: "image/png"}));
    box.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
}"""


async def edit(page, text):
    await button(page, "Edit").first.click()
    await page.get_by_label("Question").fill(text)
    await button(page.get_by_role("dialog"), "Send").click()


async def test_regenerate_fork_and_edit(browser):
    async with opened(browser, ScriptedModel(list("ABCDE"))) as (page, _):
        origin, fork = page.locator(".pane").nth(0), page.locator(".pane").nth(1)
        await say(page, "One")
        await say(page, "Two")
        await shows(page, "One", "A", "Two", "B")
        await has_ended(page)
        await button(page, "Regenerate").click()
        await shows(page, "One", "A", "Two", "C")

        await button(page, "Fork from here").first.click()
        await say(fork, "Three")
        await shows(fork, "One", "A", "Three", "D")
        await edit(page, "Uno")
        for _ in ("live", "stored"):
            await shows(origin, "Uno", "E")
            await shows(fork, "One", "A", "Three", "D")
            await expect(page.locator(".pane h2")).to_have_text(["One", "One (fork)"])
            await expect(button(origin, "Show older messages")).to_be_hidden()
            await page.reload()


@pytest.mark.parametrize("how", ["attach", "paste"])
async def test_an_image_is_sent_shown_and_kept_through_an_edit(browser, how):
    model = ScriptedModel(["A dot.", "Un point."])
    async with opened(browser, model) as (page, _):
        if how == "paste":
            await box(page).evaluate(PASTE, list(PNG))
        else:
            async with page.expect_file_chooser() as choosing:
                await button(page, "Attach an image or a PDF").click()
            files = [("dot.png", "image/png", PNG), ("a.zip", "application/zip", b"PK")]
            chosen = [{"name": n, "mimeType": kind, "buffer": data} for n, kind, data in files]
            await (await choosing.value).set_files(chosen)
            await expect(page.get_by_role("alert")).to_contain_text("a.zip is no PNG")
        await expect(page.locator(".composer").get_by_role("img", name="dot.png")).to_be_visible()
        await say(page, "What?")
        await shows(page, "What?", "A dot.")
        await expect(page.locator(".composer canvas")).to_have_count(0)
        await edit(page, "Quoi?")
        for _ in ("live", "stored"):
            await shows(page, "Quoi?", "Un point.")
            await expect(page.locator(".turn canvas")).to_be_visible()
            await page.reload()
        async with page.expect_download() as saving:
            await button(page, "Save dot.png").click()
        assert (await (await saving.value).path()).read_bytes() == PNG
    assert [len(prompt.messages[-1].attachments) for prompt in model.prompts] == [1, 1]


@pytest.mark.parametrize(("choice", "refunds"), [("Approve", [5]), ("Deny", [])])
async def test_the_user_decides_on_a_call_that_is_theirs(browser, choice, refunds):
    shop = Shop([Shop.REFUND, "Done."])
    async with opened(browser, shop.agent) as (page, _):
        await say(page, "Refund it")
        for _ in ("live", "stored"):
            await expect(page.locator(".waiting")).to_contain_text('Allow refund?{"amount": 5}')
            await page.reload()
        await button(page, choice).click()
        await shows(page, "Refund it", "Done.")
        await expect(page.locator(".waiting")).to_have_count(0)
        assert shop.refunds == refunds


@pytest.mark.parametrize("kind", ["the host's", "a client's tool"])
async def test_a_call_that_the_user_cannot_approve_waits_for_its_decision(browser, kind):
    pick = Tool.from_schema("refund", "Ask.", {"type": "object"})
    script = [ToolCall("c", "refund", '{"amount": 5}'), "Done."]
    is_hosts = kind == "the host's"
    agent = Shop(script, "host").agent if is_hosts else Agent(ScriptedModel(script), tools=[pick])
    async with opened(browser, agent) as (page, rt):
        await say(page, "Refund it")
        await expect(page.locator(".waiting")).to_contain_text("refund")
        await expect(button(page, "Approve")).to_have_count(0)
        waiting = await anext(rt.waiting_turns("acme"))
        turn = await rt.scope(*ANN).session(waiting.key.conversation).turn(1)
        await turn.deny(waiting.calls[0].id)
        await shows(page, "Refund it", "Done.")
        await expect(page.locator(".waiting")).to_have_count(0)
