import json

import anyio
import pytest
from playwright.async_api import expect

from runtime.server.console.markdown import blocks_of
from runtime.testing import ScriptedModel
from tests.server.console.kit import MARKUP, button, has_ended, opened, say, serving
from tests.server.kit import bearer

pytestmark = pytest.mark.anyio

CODE = f"print({'1, ' * 80}<b>)"
REPLY = f"""# Plan

Some **bold** text, `code` and a [link](https://example.com/a).
A second line.

1. One

   More of one.

2. Two
   - Deep

> Quoted

```python
{CODE}
```

{"| Heading " * 30}|
{"|--:" * 30}|
{"| 1 " * 30}|

---
Done."""
MIXED = """مرحبا، هذا مثال:

```
total = f(1, 20)
```

| | | |
|-|-|-|
| 1 | 20 | 300 |

An English line.
هذه جملة عربية، ثم نهاية.
"""
# Where each word begins on the screen.
LEFT_EDGES = """(words) => words.map((word) => {
    const message = document.querySelector(".message.assistant");
    const texts = document.createTreeWalker(message, NodeFilter.SHOW_TEXT);
    while (!texts.nextNode().data.includes(word));
    const range = new Range();
    range.setStart(texts.currentNode, texts.currentNode.data.indexOf(word));
    range.setEnd(texts.currentNode, range.startOffset + word.length);
    return range.getBoundingClientRect().left;
})"""
# Each runs from left to right.
RUNS = [
    ["مثال", "مرحبا"],
    ["total", "f(", "20)"],
    ["An", "line", "."],
    ["نهاية", "جملة"],
    ["line", "نهاية"],
]


@pytest.mark.parametrize(
    ("text", "built"),
    [
        (MARKUP, [MARKUP]),
        ("[a](HTTP://b.example)", [["a", {"href": "HTTP://b.example"}, "a"]]),
        ("[a](mailto:b@c.example)", ["a"]),
        ("[a](//b.example)", ["a"]),
        ("[a](/api/v1/sessions)", ["a"]),
        ("[a](javascript:alert(1))", ["[a](javascript:alert(1))"]),
        ("![a](https://b.example/?secret)", [["a", {"href": "https://b.example/?secret"}, "a"]]),
        ("![a](data:image/png;base64,AAAA)", ["a"]),
    ],
)
def test_only_a_link_to_the_web_is_live(text, built):
    assert blocks_of(text) == [(0, ["p", {}, *built])]


@pytest.mark.parametrize(
    "text",
    [
        "*" * 4000 + "a" + "*" * 4000,
        ">" * 4000 + "a",
        "[a]: http://" + "x" * 4000 + "\n\n" + "[a]" * 1000,
        "|a" * 150 + "\n" + "|-" * 150 + "\n" + "a\n" * 150,
    ],
    ids=["emphasis", "quotes", "references", "cells"],
)
def test_a_crafted_text_gives_a_small_tree(text):
    assert len(json.dumps(blocks_of(text))) < 4 * len(text)


async def test_the_route_needs_a_key_and_refuses_a_long_text():
    async with serving(ScriptedModel()) as server:
        path, body = "/api/v1/console/markdown", {"texts": ["a" * 20_000] * 2}
        assert (await server.http.post(path, json=body)).status_code == 401
        refused = await server.http.post(path, json=body, headers=bearer("ann"))
        assert "32000 characters" in refused.json()["error"]["message"]


async def test_a_reply_takes_the_same_form_piece_by_piece_as_when_it_is_stored(browser):
    pieces = [REPLY[: REPLY.index("2.") + 1], *REPLY[REPLY.index("2.") + 1 :].partition("<b>")]
    gates = [anyio.Event() for _ in pieces]
    model = ScriptedModel([[each for pair in zip(pieces, gates, strict=True) for each in pair]])
    options = {"viewport": {"width": 390, "height": 800}, "permissions": ["clipboard-read"]}
    async with opened(browser, model, **options) as (page, _):
        reply = page.locator(".message.assistant")
        await say(page, "Plan")
        for gate, last in zip(gates, ("More of one.", "print(", "<b>", "Done."), strict=True):
            await expect(reply).to_contain_text(last)
            await expect(reply).to_have_attribute("aria-busy", "false")
            gate.set()
        await has_ended(page)
        live = await reply.inner_html()
        await page.reload()
        await has_ended(page)
        assert await reply.inner_html() == live
        await expect(reply.locator("h1, strong, ol > li li")).to_have_text(["Plan", "bold", "Deep"])
        await expect(reply.get_by_role("link")).to_have_attribute("href", "https://example.com/a")
        overflows = "(element) => element.scrollWidth > element.clientWidth"
        wide = [reply.locator("pre"), reply.locator(".table"), page.locator(".transcript")]
        assert [await each.evaluate(overflows) for each in wide] == [True, True, False]
        for name, copied in (("Copy code", CODE), ("Copy", REPLY)):
            await button(page, name).click()
            assert await page.evaluate("navigator.clipboard.readText()") == copied


async def test_a_reply_longer_than_a_request_is_shown_whole(browser):
    many = "".join(f"**{number}** {'word ' * 20}\n\n" for number in range(700))
    async with opened(browser, ScriptedModel([[f"{many}```\n{'line' * 9000}"]])) as (page, _):
        await say(page, "Go")
        await has_ended(page)
        await expect(page.locator("strong")).to_have_text([str(each) for each in range(700)])
        assert await page.locator(".code pre").text_content() == "line" * 9000


async def test_each_line_has_its_own_direction_and_code_runs_left_to_right(browser):
    async with opened(browser, ScriptedModel([[MIXED]])) as (page, _):
        await say(page, "Show")
        await has_ended(page)
        await expect(page.locator("td")).to_have_text(["1", "20", "300"])
        for words in RUNS:
            edges = await page.evaluate(LEFT_EDGES, words)
            assert edges == sorted(edges), words
        cells = [(await cell.bounding_box())["x"] for cell in await page.locator("td").all()]
        assert cells == sorted(cells)
