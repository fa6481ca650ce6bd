import pytest
from playwright.async_api import expect

from runtime import Agent, Recall, SlidingWindow
from runtime.testing import ScriptedModel
from tests.server.console.kit import ANN, box, button, exchange, opened, say, shows, visit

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


async def test_a_long_conversation_has_true_counts_and_what_matters_first(browser):
    agent = Agent(ScriptedModel(), recall=Recall())
    async with opened(browser, agent) as (page, rt):
        texts = [f"Line {number}" for number in range(240)]
        texts[4:6] = ["Leave your next message in locker 4417", "Noted."]
        chat = rt.scope(*ANN).session("long")
        await chat.append(exchange(*texts))
        await visit(page, "long")
        await button(page, "Inspect the prompt").click()
        badges, counts = page.locator(".verdicts .badge"), page.locator(".inspector > p")
        await expect(badges.first).to_have_text("The question")
        await expect(badges.filter(has_text="Recalled")).to_have_count(0)

        await box(page).fill("Which locker?")
        await expect(badges.nth(1)).to_have_text("Recalled: its words match")
        await expect(badges.nth(1)).to_be_in_viewport()
        kept = sum(not each.gate for each in (await chat.preview("Which locker?")).verdicts)
        await expect(counts).to_contain_text(f"{kept} in the prompt, {241 - kept} left out")
