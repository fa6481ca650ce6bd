import pytest
from fastapi import HTTPException, Request
from playwright.async_api import expect

from runtime.server import Identity
from runtime.testing import ScriptedModel
from tests.server.console.kit import box, button, opened, say, shows, sign_in

pytestmark = pytest.mark.anyio


class Host:
    """Knows its users by a table, from a key or from "cookie" if there is none."""

    def __init__(self, **users):
        self.users = users
        self.refusal = HTTPException(401, "Send the header.", {"WWW-Authenticate": "Bearer"})
        self.options = {"identity": self.identify}

    async def identify(self, request: Request):
        key = request.headers.get("authorization", "cookie").removeprefix("Bearer ")
        if key not in self.users:
            raise self.refusal
        return Identity("acme", self.users[key])


async def test_a_wrong_key_is_explained(browser):
    async with opened(browser, ScriptedModel(), key="wrong") as (page, _):
        await expect(page.get_by_role("alert")).to_have_text("The server does not know this key.")
        await sign_in(page, "ann")
        await expect(box(page)).to_be_visible()
        await expect(button(page, "Operator")).to_be_hidden()


@pytest.mark.parametrize(("user", "draft"), [("ann", "My secret"), ("bob", "")])
async def test_a_replaced_key_leads_to_sign_in_and_only_its_user_gets_the_draft(
    browser, user, draft
):
    host = Host(old="ann")
    async with opened(browser, ScriptedModel(), key="old", host=host.options) as (page, _):
        await say(page, "Hi")
        await expect(page.locator(".session span")).to_have_text("Hi")
        await box(page).fill("My secret")
        await expect(button(page, "Send")).to_be_enabled()
        host.users = {"new": user}
        await page.keyboard.press("Enter")
        await expect(page.locator("#sign-in-error")).to_contain_text("does not know this key")
        await sign_in(page, "new")
        await expect(box(page)).to_have_value(draft)
        assert ("secret" in await page.evaluate("JSON.stringify(sessionStorage)")) == bool(draft)


@pytest.mark.parametrize("how", ["back", "from the cache", "focus"])
async def test_another_user_of_a_hosts_cookie_gets_an_empty_box(browser, how):
    host = Host(cookie="ann")
    async with opened(browser, ScriptedModel(), key=None, host=host.options) as (page, _):
        await box(page).fill("My secret")
        if how == "back":
            await page.goto(page.url.partition("#")[0] + "icon.svg")
        host.users["cookie"] = "bob"
        if how == "back":
            await page.go_back()
        elif how == "focus":
            await page.evaluate("dispatchEvent(new Event('focus'))")
        else:  # A browser under test keeps no page in its cache, so this stands in for one.
            await page.evaluate(
                "dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))"
            )
        await expect(box(page)).to_have_value("")


@pytest.mark.parametrize(
    ("refusal", "shown"),
    [
        (HTTPException(401, "Your visit has timed out."), "Your visit has timed out."),
        (HTTPException(303, headers={"Location": "/chat/login"}), "Sign in, in a new tab"),
    ],
)
async def test_an_expired_cookie_shows_the_hosts_own_way_back_in(browser, refusal, shown):
    host = Host(cookie="ann")
    async with opened(browser, ScriptedModel(), key=None, host=host.options) as (page, _):
        await say(page, "Hi")
        await expect(page.locator(".session span")).to_have_text("Hi")
        await box(page).fill("More")
        await expect(button(page, "Send")).to_be_enabled()
        host.users, host.refusal = {}, refusal
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()
        host.users["cookie"] = "ann"
        await page.reload()
        await shows(page, "Hi", "You said: Hi")
        await expect(box(page)).to_have_value("More")


async def test_signing_out_signs_the_other_tab_out_too(browser):
    async with opened(browser, ScriptedModel()) as (page, _):
        other = await page.context.new_page()
        await other.goto(page.url)
        await sign_in(other, "ann")
        await box(other).fill("My secret")
        await button(page, "Sign out").click()
        for tab in (page, other):
            await expect(tab.get_by_label("Key")).to_be_visible()
            assert await tab.evaluate("sessionStorage.length") == 0


async def test_an_outage_at_load_asks_for_no_key(browser):
    host = Host()
    host.refusal = HTTPException(503, "Back in a minute.")
    async with opened(browser, ScriptedModel(), key=None, host=host.options) as (page, _):
        await expect(page.get_by_role("alert")).to_have_text("Back in a minute.")
        await expect(page.get_by_label("Key")).to_be_hidden()
        host.users["cookie"] = "ann"
        await button(page, "Try again").click()
        await expect(box(page)).to_be_visible()
