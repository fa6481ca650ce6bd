import pytest
from playwright.async_api import expect

from runtime import Agent
from runtime.testing import ScriptedModel
from tests.server.console.kit import ANN, MARKUP, button, exchange, opened, shows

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


@pytest.mark.parametrize(
    ("query", "written"),
    [("quokka", "quokka"), ("invoices", "Invoice"), ("zurich", "Zürich"), ("深圳发票", "深圳发票")],
)
@pytest.mark.parametrize("role", ["user", "assistant"])
async def test_a_match_late_in_a_long_message_is_shown_and_marked(browser, query, written, role):
    filler = "Nothing much is said in this paragraph.\n\n"
    long = f"{filler * 110}Here, 发 and **bold**, at last is {written} for you.\n\n{filler * 60}"
    async with opened(browser, ScriptedModel()) as (page, rt):
        said = [{"role": role, "content": long}, *exchange("Thanks", filler * 40)]
        await rt.scope(*ANN).session("long").append(said)
        await page.get_by_role("searchbox").fill(query)
        await expect(page.locator(".hit mark", has_text=written)).to_be_in_viewport(ratio=1)
        await page.locator(".hit").click()
        await expect(page.locator(".found mark", has_text=written)).to_be_in_viewport()
