"""Runs the Python blocks of each page in order, in one namespace."""

import ast
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from runtime.testing import ScriptedServer

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _scripted_world(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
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
