"""Readers that stall, and streams that are open when the host stops."""

import socket
import subprocess
import sys

import anyio
import httpx
import pytest

from runtime.server import streaming
from runtime.server.streaming import EventStream, TextStream
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, bearer

HOST = """
import socket, sys, anyio, uvicorn
from runtime import Limits
from runtime.testing import ScriptedModel
from tests.server.kit import make_app

model = ScriptedModel(lambda prompt: ["Half", anyio.Event()])
app, _ = make_app(model, limits=Limits(shutdown_grace=0.1))
config = uvicorn.Config(app, ws="none", timeout_graceful_shutdown=1)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.mark.trio
@pytest.mark.parametrize("taken", [0, 1, 2, 3], ids=["head", "first", "last", "closing"])
@pytest.mark.parametrize("kind", [TextStream, lambda pieces: EventStream(pieces, 0)])
async def test_a_reader_that_stalls_at_any_point_is_dropped(autojump_clock, kind, taken):
    sent = []

    async def pieces():
        yield b"One"
        yield b"Two"

    async def send(message):
        if len(sent) == taken:
            await anyio.sleep_forever()
        sent.append(message)

    with anyio.fail_after(10 * streaming.STALL_TIMEOUT):
        await kind(pieces())({"type": "http", "method": "GET"}, anyio.sleep_forever, send)
    assert anyio.current_time() == 60


@pytest.mark.skipif(sys.platform == "win32", reason="It needs SIGTERM.")
@pytest.mark.slow
def test_a_stream_that_a_hosts_shutdown_cuts_does_not_look_whole(pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-c", HOST, str(fd)]
        host = subprocess.Popen(command, pass_fds=[fd], cwd=pytestconfig.rootpath)
    try:
        with httpx.Client(base_url=url, headers=bearer("ann"), timeout=30, verify=False) as http:
            http.post(f"{CHAT}/turns", json={"text": "Hi"})
            requests = [
                http.build_request("GET", f"{CHAT}/turns/1/events"),
                http.build_request("POST", COMPLETIONS, json=asking(stream=True)),
                http.build_request("POST", GATEWAY, json={"query": "Hi"}),
            ]
            streams = [http.send(each, stream=True).iter_text() for each in requests]
            assert all("Half" in next(each) for each in streams)
            host.terminate()
            for each in streams:
                with pytest.raises(httpx.RemoteProtocolError):
                    list(each)
        host.wait(15)
    finally:
        host.kill()
        host.wait()
