import anyio
import pytest
from playwright.async_api import expect

from runtime import Agent, Limits
from runtime.testing import ScriptedModel
from tests.server.console.kit import MARKUP, button, opened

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
        await expect(slots.locator("b")).to_have_text("1")
        go_on.set()
