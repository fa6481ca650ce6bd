import pytest
from playwright.async_api import expect

from runtime import Agent
from runtime.testing import ScriptedModel
from tests.server.console.kit import ANN, MARKUP, button, opened, shows

pytestmark = pytest.mark.anyio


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
