"""The page of examples/use_chat, built from its source and driven in real Chromium."""

import json
import os
import shutil
import signal
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from playwright.async_api import expect

from runtime.testing import ScriptedServer
from tests import node

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[3] / "examples/use_chat"
PATIENCE = 30_000


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # Playwright runs on no other.


@pytest.fixture(scope="module")
async def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page") / "use_chat"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("node_modules", "dist"))
    (folder / "node_modules").symlink_to(node.require("@ai-sdk/react").parents[1])
    await anyio.run_process(["npm", "run", "--no-update-notifier", "build"], cwd=folder)
    return folder


@asynccontextmanager
async def running(built, folder, port, provider):
    command = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", built, "--port", str(port)]
    command += ["--timeout-graceful-shutdown", "1", "--no-access-log"]
    env = {"MODEL": "any", "OPENAI_BASE_URL": provider.base_url, "OPENAI_API_KEY": "dummy"}
    process = await anyio.open_process(command, cwd=folder, env={**os.environ, **env})
    async with process:
        try:
            log = b""
            while b"Uvicorn running" not in log:
                log += await process.stderr.receive()
            yield process
        finally:
            if process.returncode is None:
                process.kill()


@pytest.fixture
def port():
    """A port that nobody else is given, and that refuses connections while no server runs."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_the_example_names_the_versions_that_are_tested():
    wanted, tested = (
        json.loads((folder / "package.json").read_text())["dependencies"]
        for folder in (EXAMPLE, node.FOLDER)
    )
    assert wanted.items() <= tested.items()


@pytest.mark.timeout(180)
async def test_a_reply_ends_whole_and_once_after_a_reload_a_restart_and_a_crash(
    browser, built, tmp_path, port
):
    gate = anyio.Event()
    provider = ScriptedServer(lambda prompt: [f"<b>{len(provider.prompts)}", " half", gate, " end"])
    async with provider, await browser.new_context() as context:
        page, faults, shown = await context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))

        async def shows(*last):
            await expect(page.locator(".user, .assistant")).to_have_text(
                [*shown, *last], timeout=PATIENCE
            )

        async def ask(text, call):
            nonlocal gate
            gate = anyio.Event()
            await page.get_by_label("Message").fill(text)
            await page.get_by_role("button", name="Send").click()
            await shows(text, f"<b>{call} half")

        async def ends(text, call):
            gate.set()
            shown.extend([text, f"<b>{call} half end"])
            await shows()
            await expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=PATIENCE)

        async def stop(process, how):
            process.send_signal(how)
            await process.wait()
            await expect(page.get_by_role("status")).to_have_text("Reconnecting…", timeout=PATIENCE)

        async with running(built, tmp_path, port, provider) as process:
            await page.goto(f"http://127.0.0.1:{port}/")
            await ask("Reload", 1)
            await page.reload()
            await shows("Reload", "<b>1 half")
            await ends("Reload", 1)

            await ask("Restart", 2)
            await stop(process, signal.SIGTERM)
        async with running(built, tmp_path, port, provider) as process:
            await shows("Restart", "<b>3 half")
            await ends("Restart", 3)

            await ask("Crash", 4)
            await stop(process, signal.SIGKILL)
        gate.set()  # This time the turn may end before the page is back.
        async with running(built, tmp_path, port, provider):
            await ends("Crash", 5)

            await ask("Stop", 6)
            await page.get_by_role("button", name="Stop").click()
            await page.get_by_role("button", name="Regenerate").click()
            await ends("Stop", 7)
            await page.reload()
            await shows()
        assert (faults, len(provider.prompts)) == ([], 7)
