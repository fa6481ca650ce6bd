"""The console's main paths in a second browser."""

from contextlib import contextmanager
from types import SimpleNamespace

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from runtime import ModelError
from runtime.testing import ScriptedModel
from tests.server.console.kit import ANN, MARKUP, PATIENCE, exchange, serving
from tests.server.console.test_actions import PNG
from tests.server.console.test_markdown import CODE, LEFT_EDGES, MIXED, REPLY, RUNS
from tests.server.console.test_sign_in import Host
from tests.server.frontends.kit import Shop

pytestmark = pytest.mark.slow

TEXTS = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def until(self, condition):
        return WebDriverWait(self.browser, PATIENCE / 1000, 0.02).until(lambda _: condition())

    def find(self, selector):
        def shown():
            found = self.browser.find_elements("css selector", selector)
            return next((each for each in found if each.is_displayed()), None)

        return self.until(shown)

    def shows(self, *texts, at=".message"):
        self.until(lambda: tuple(self.browser.execute_script(TEXTS, at)) == texts)

    def has_ended(self):
        self.find(".turn:last-child[aria-busy=false]:not(:has([aria-busy=true]))")

    def type(self, text):
        self.find(".composer textarea").send_keys(text)
        self.find(".send:enabled")

    def say(self, text):
        self.type(text)
        self.find(".composer textarea").send_keys(Keys.ENTER)


@contextmanager
def opened(firefox, agent, host=None):
    host = host or Host(cookie="ann")
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(serving(agent, **host.options)) as server,
    ):
        firefox.get(f"{server.url}/console/")
        try:
            yield Page(firefox), SimpleNamespace(**vars(server), call=portal.call)
        finally:
            firefox.get("about:blank")


def test_markdown_markup_and_direction(firefox):
    with opened(firefox, ScriptedModel([[MIXED], [REPLY], [MARKUP]])) as (page, _):
        page.say("Show")
        page.has_ended()
        for words in RUNS:
            edges = firefox.execute_script(f"return ({LEFT_EDGES})(arguments[0])", words)
            assert edges == sorted(edges), words
        page.say("Plan")
        page.shows("total = f(1, 20)", CODE, at=".code pre")
        page.say("Markup")
        page.shows("Markup", MARKUP, at=".turn:last-child .message")
        page.has_ended()
        assert firefox.find_elements("css selector", "#chat :is(img, script)") == []
        page.find(".turn:last-child .copy").click()
        page.find(".composer textarea").send_keys(Keys.CONTROL, "v")
        assert page.find(".composer textarea").get_property("value") == MARKUP


def test_a_reply_outlasts_a_double_click_a_reload_and_a_cut_and_then_stops(firefox):
    gates = []

    def script(_):
        gates.append(anyio.Event())
        return ["One", gates[0], " two", anyio.Event()]

    with opened(firefox, ScriptedModel(script)) as (page, server):
        page.type("Count")
        ActionChains(firefox).double_click(page.find(".send")).perform()
        page.shows("Count", "One")
        firefox.refresh()
        page.shows("Count", "One")
        server.call(server.network.cut_feeds)
        server.call(gates[0].set)
        page.shows("Count", "One two")
        server.call(server.network.silence_feeds)
        page.find(".stop").click()
        page.shows("Stopped.", at=".ending")


def test_a_failure_a_retry_an_image_and_an_approval(firefox, tmp_path):
    shop = Shop([ModelError("A secret.", kind="auth"), Shop.REFUND, "Done."])
    (image := tmp_path / "dot.png").write_bytes(PNG)
    with opened(firefox, shop.agent) as (page, _):
        page.find(".composer")
        firefox.find_element("css selector", "[type=file]").send_keys(str(image))
        page.say("Refund it")
        page.has_ended()
        firefox.refresh()
        page.shows("The model refused this server's key. Tell its operator.", at=".ending")
        page.find(".turn canvas")
        page.find(".again").click()
        page.find(".waiting .primary").click()
        page.shows("Refund it", "Done.")
        assert shop.refunds == [5]


def test_after_back_another_user_gets_an_empty_box(firefox):
    host = Host(cookie="ann")
    with opened(firefox, ScriptedModel(), host) as (page, server):
        page.type("My secret")
        firefox.get(f"{server.url}/console/icon.svg")
        host.users["cookie"] = "bob"
        firefox.back()
        page.find(".send:disabled")
        assert page.find(".composer textarea").get_property("value") == ""


def test_a_search_marks_its_match_and_a_deletion_is_told(firefox):
    with opened(firefox, ScriptedModel()) as (page, server):
        chat = server.rt.scope(*ANN).session("trip")
        server.call(chat.append, exchange("Where?", "Far.\n\n" * 200 + "In **Zürich**."))
        page.find("#query").send_keys("zurich")
        page.shows("Zürich", at=".hit mark")
        page.find(".hit").click()
        page.shows("Zürich", at=".found mark")
        server.call(chat.delete)
        page.shows("This conversation was deleted.", at=".pane [role=alert]")
