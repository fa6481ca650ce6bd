"""The manual's code runs, its links lead somewhere, and its reference is complete.

The Python blocks of a page run in order, in one namespace.
"""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import anyio
import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from markdown_it import MarkdownIt

from runtime.testing import ScriptedServer
from tests.released.surface import MODULES

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
ALL_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in ALL_PAGES if BLOCK.search(page.read_text("utf-8"))]
MARKDOWN = MarkdownIt("commonmark").enable("table")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def _scripted_world(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("DATABASE_URL", "REDIS_URL"):
        monkeypatch.delenv(name, raising=False)
    # In a thread, so that a block which blocks is still served.
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(ScriptedServer(strict=True)) as server,
    ):
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.base_url)
            monkeypatch.setenv(f"{provider}_API_KEY", "dummy-key")
        yield


async def run_page(page, monkeypatch):
    text = page.read_text("utf-8")
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # Dataclasses and pydantic look it up.
    for block in BLOCK.finditer(text):
        # Blank lines in front give a traceback the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(2))
        source += re.sub(f"(?m)^{block[1]}", "", block[2])
        code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, vars(module))
        else:  # On a thread, since it may start an event loop of its own.
            await anyio.to_thread.run_sync(exec, code, vars(module))
    return module


@pytest.mark.usefixtures("_scripted_world")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
async def test_the_code_on_a_page_runs(page, monkeypatch):
    await run_page(page, monkeypatch)


async def test_a_broken_block_is_caught(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport anyio\n```\n- In a list:\n"
        "  ```python\n  await anyio.sleep(0)\n  1 / 0\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError):
        await run_page(page, monkeypatch)


@pytest.mark.usefixtures("_scripted_world")
async def test_the_tutorials_app_serves_its_customers_and_passes_its_own_test(monkeypatch):
    shop = await run_page(ROOT / "docs/tutorial.md", monkeypatch)
    await anyio.to_thread.run_sync(shop.test_a_customer_cannot_see_anothers_order)

    ann, history = {"Authorization": "Bearer ann-key"}, "/api/v1/sessions/support/messages"
    question = {"query": "Where is order 42?", "session_id": "support"}
    async with (
        shop.api.lifespan(),
        httpx.AsyncClient(transport=httpx.ASGITransport(shop.app), base_url="http://shop") as http,
    ):
        reply = await http.post("/api/v1/chat/stream", json=question, headers=ann)
        assert reply.text == "You said: Where is order 42?"
        messages = (await http.get(history, headers=ann)).json()["messages"]
        assert (messages[0]["text"], messages[-1]["text"]) == ("Hello, I am Ann.", reply.text)
        assert (await http.get(history)).status_code == 401
        assert (await http.get("/console/")).status_code == 200


@pytest.mark.usefixtures("_scripted_world")
async def test_the_example_of_shared_limits_runs_with_a_redis(server_of, monkeypatch, caplog):
    monkeypatch.setenv("REDIS_URL", server_of("redis").new_database())
    page = await run_page(ROOT / "docs/redis.md", monkeypatch)
    assert page.reply.text == "You said: Hello"
    assert not caplog.records  # A Redis that cannot be reached would only be logged.


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    tokens, seen = MARKDOWN.parse(page.read_text("utf-8")), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(part.content for part in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def local_links(page):
    for token in MARKDOWN.parse(page.read_text("utf-8")):
        for part in token.children or ():
            link = part.attrs.get("href") or part.attrs.get("src")
            if link and not urlsplit(link).scheme:
                yield unquote(link)


def broken_links(page):
    for link in local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_caught(tmp_path):
    (tmp_path / "other.md").write_text("## The `fast` extra\n```sh\n# Comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[a](#top) [b](other.md#the-fast-extra) [c](other.md#comment) ![d](gone.png)\n\n"
        "| Table |\n|---|\n| [e](#bottom) |\n"
    )
    assert list(broken_links(page)) == ["other.md#comment", "gone.png", "#bottom"]


def test_the_readme_leads_to_every_page():
    readme, *pages = ALL_PAGES
    assert set(pages) - {ROOT / link for link in local_links(readme)} == set()


def public_names(module):
    """Each exported name, and the methods and properties that an exported class defines."""
    for name in module.__all__:
        yield name
        if inspect.isclass(value := getattr(module, name)):
            for member, part in vars(value).items():
                is_code = inspect.isfunction(part) or isinstance(part, property | classmethod)
                if is_code and not member.startswith("_"):
                    yield f"{name}.{member}"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    command = [sys.executable, ROOT / "docs/build_reference.py", folder]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return folder


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_has_every_public_name_with_a_docstring(name, reference):
    html = (reference / f"{name.replace('.', '/')}.html").read_text("utf-8")
    # An entry's link to itself is followed at once by its docstring, if it has one.
    entry = r'<a class="headerlink" href="#([\w.]+)"></a>\s*<div class="docstring">'
    module = import_module(name)
    assert sorted(set(public_names(module)) - set(re.findall(entry, html))) == []
    # A class with no docstring of its own would be shown with that of its base.
    classes = filter(inspect.isclass, (getattr(module, each) for each in module.__all__))
    assert [each.__name__ for each in classes if not vars(each).get("__doc__")] == []
