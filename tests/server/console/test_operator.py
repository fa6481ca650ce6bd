import anyio
import pytest
from playwright.async_api import expect

from runtime import Agent, Limits, Quota, QuotaExceededError, TenantLimit
from runtime.testing import ScriptedModel
from tests.server.console.kit import ANN, MARKUP, button, opened
from tests.server.frontends.kit import Shop

pytestmark = pytest.mark.anyio


async def test_the_operator_sees_slots_and_queues_change(browser):
    go_on = anyio.Event()
    agent, limits = Agent(ScriptedModel(lambda _: [go_on, "Done."])), Limits(max_concurrency=1)
    async with opened(browser, agent, key="operator", limits=limits) as (page, rt):
        await button(page, "Operator").click()
        slots, queues = page.locator(".legend").nth(0), page.locator(".legend").nth(1)
        await expect(slots.locator("b")).to_have_text("0")
        for number in range(3):
            await rt.scope(MARKUP, "u1").session(f"chat-{number}").start("Hi")
        await expect(queues.locator("span, b")).to_have_text([MARKUP, "2"])
        await expect(slots.locator("li")).to_have_text(["In use1", f"· {MARKUP}1"])
        go_on.set()


async def test_the_operator_sees_capacity_refusals_approvals_and_quotas_after_a_reload(browser):
    plan = TenantLimit(quota=Quota(tokens=1, per="month"))
    limits = Limits(max_concurrency=7, tenants={"acme": plan}, shutdown_grace=0)
    agent = Shop([Shop.REFUND], by="host").agent
    async with opened(browser, agent, key="operator", limits=limits) as (page, rt):
        await (await rt.scope(*ANN).session("refund").start("Refund it")).pending()
        with pytest.raises(QuotaExceededError):
            await rt.scope(*ANN).session("other").send("Hi")
        await button(page, "Operator").click()
        await page.reload()
        tiles = page.locator(".tiles .card")
        await expect(tiles).to_contain_text(["Workers1", "Slots in use0 of 7", "Refused1"])
        await expect(page.locator(".refusals")).to_have_text("Refused: quota_exceeded 1")
        waiting = page.get_by_label("Waiting for a decision").locator("td")
        await expect(waiting).to_contain_text(["acme", "ann", "refund", "refund", "host"])
        used = (await rt.quota("acme")).used
        await expect(page.get_by_label("Tokens by tenant")).to_contain_text(f"{used} of 1 a month")
