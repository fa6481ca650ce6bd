from contextlib import closing

import pytest

from tests import node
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
    program = node.require("@modelcontextprotocol/server-everything") / "dist/index.js"
    return ["node", program, "stdio"]
