"""The Node packages that tests run against."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

FOLDER = Path(__file__).parent


def require(package):
    """Return the package's folder. Without it or Node, skip the test, or fail it in CI."""
    folder = FOLDER / "node_modules" / package
    if not (shutil.which("node") and folder.exists()):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("Needs Node, and: npm install --prefix tests/node --no-package-lock")
    return folder


@contextmanager
def scripting(program, *arguments):
    """Start a program that uses scripts.mjs, and give a function that runs JavaScript in it."""

    async def run(script):
        print(json.dumps(script), file=process.stdin, flush=True)
        state = json.loads(await anyio.to_thread.run_sync(process.stdout.readline))
        assert "crash" not in state, state["crash"]
        return state

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": sys.__stderr__}
    command = ["node", FOLDER / program, *arguments]
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        yield run
        process.kill()
