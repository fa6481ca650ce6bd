import pytest
from playwright.async_api import expect

from runtime import Agent, Recall, SlidingWindow
from runtime.testing import ScriptedModel
from tests.server.console.kit import box, button, opened, say, shows

pytestmark = pytest.mark.anyio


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
