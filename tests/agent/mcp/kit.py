"""Real MCP servers, and an agent that calls whichever tool it is told to."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from runtime import Agent, Role
from runtime.testing import ScriptedModel
from tests.kit import call

DESK = [sys.executable, str(Path(__file__).with_name("desk.py"))]
TIME = [sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC"]


class HttpDesk:
    """Keeps its port between runs. While it is not running, connections are refused."""

    def __init__(self):
        self._reserved = self._bind(0)
        self.port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    @staticmethod
    def _bind(port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    @contextmanager
    def running(self):
        with self._bind(self.port) as listener:
            listener.listen()
            fd = listener.fileno()
            process = subprocess.Popen([*DESK, str(fd)], pass_fds=[fd])
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def close(self):
        self._reserved.close()


def _script(prompt):
    last = prompt.messages[-1]
    if last.role == Role.TOOL:
        return last.text
    if last.text == "list":
        return " ".join(tool.name for tool in prompt.tools) or "none"
    name, _, arguments = last.text.partition(" ")
    return call(name, "c1", arguments or "{}")


def agent_with(*tools):
    """It answers "list" with its tools' names, and "NAME {arguments}" with that tool's result."""
    return Agent(ScriptedModel(_script), tools=tools)


async def say(rt, text, tenant="acme", user="u1", name="chat"):
    return (await rt.scope(tenant, user).session(name).send(text)).text


def bearer(key):
    return {"Authorization": f"Bearer SECRET-{key.tenant}-{key.user}"}
