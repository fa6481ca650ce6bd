import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests.agent.mcp.kit import HttpDesk


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def desk():
    """The address of a server that tests share."""
    with closing(HttpDesk()) as server, server.running():
        yield server.url


@pytest.fixture
def own_desk():
    with closing(HttpDesk()) as server:
        yield server


@pytest.fixture
def everything():
    """The command of the protocol's reference server, which speaks the older era."""
    modules = Path(__file__).parents[2] / "node/node_modules"
    program = modules / "@modelcontextprotocol/server-everything/dist/index.js"
    if not (shutil.which("node") and program.exists()):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("Needs Node, and: npm install --prefix tests/node --no-package-lock")
    return ["node", program, "stdio"]
