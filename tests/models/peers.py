"""Stand-ins for the other side: a sink, connections with no socket, and a raw server."""

import json
import socket
import threading
from contextlib import asynccontextmanager, suppress

import anyio

from runtime.models import OpenAIChat
from runtime.values.messages import PromptMessage, Role
from runtime.values.model import LlmCall, Prompt

PROMPT = Prompt((PromptMessage(Role.USER, "Hi"),))
MODEL = OpenAIChat("m", base_url="http://127.0.0.1:1/v1", api_key="")
DONE = b"data: [DONE]\n\n"


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def delta(finish=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


HELLO = delta(content="Hello") + delta("stop") + DONE


class Collector:
    def __init__(self, max_bytes=1 << 20):
        self.max_bytes = max_bytes
        self.pieces, self.thoughts = [], []
        self.text, self.reasoning = self.pieces.append, self.thoughts.append


async def ask(connections, model=MODEL, sink=None):
    return await model.run(LlmCall("s", model.render(PROMPT)), connections, sink or Collector())


class Canned:
    """Connections whose answer is a script: bytes to give, seconds to wait, errors to raise."""

    def __init__(self, steps, status=200, headers=None):
        self.steps, self.status, self.headers = iter(steps), status, headers or {}

    @asynccontextmanager
    async def post(self, url, headers, body, *, connect_timeout):
        self.url, self.sent_headers = url, headers
        yield self

    async def read(self):
        for step in self.steps:
            if isinstance(step, Exception):
                raise step
            if not isinstance(step, bytes):
                await anyio.sleep(step)
            elif step:
                return step
        return b""


def head(status=200, headers=None):
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    return f"HTTP/1.1 {status} X\r\n{lines}transfer-encoding: chunked\r\n\r\n".encode()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def response(body=HELLO, status=200, headers=None):
    return head(status, headers) + chunk(body) + chunk(b"")


class RawServer:
    """Answers each request on loopback with the next step, and repeats the last.

    A step is bytes to send, or a function of the socket that returns the socket to carry on
    with, or None to hang up. Threads keep it apart from the event loop under test.
    """

    def __init__(self, *steps, tls=None):
        self.requests = []  # (number of the connection, head, body)
        self.accepted = self.ended = 0
        self._steps, self._tls = list(steps or [response()]), tls
        self._changed = threading.Condition()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._stopping = False
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"
        self.model = OpenAIChat("m", base_url=self.url)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self._stopping = True
        with self._listener, socket.create_connection(("127.0.0.1", self.port)):
            self._acceptor.join()

    async def until(self, condition):
        def wait():
            with self._changed:
                return self._changed.wait_for(condition, 5)

        assert await anyio.to_thread.run_sync(wait)

    async def all_closed(self):
        await self.until(lambda: self.ended == self.accepted)

    def _accept(self):
        while True:
            peer, _ = self._listener.accept()
            if self._stopping:
                return peer.close()
            self.accepted += 1
            threading.Thread(target=self._serve, args=(peer, self.accepted), daemon=True).start()

    def _serve(self, peer, number):
        with suppress(OSError):
            if self._tls:
                peer = self._tls.wrap_socket(peer, server_side=True)
            while request := _receive(peer):
                with self._changed:
                    self.requests.append((number, *request))
                    step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
                    self._changed.notify_all()
                if isinstance(step, bytes):
                    peer.sendall(step)
                elif successor := step(peer):
                    peer = successor
                else:
                    break
        peer.close()
        with self._changed:
            self.ended += 1
            self._changed.notify_all()


def _receive(peer):
    with peer.makefile("rb") as file:
        lines = []
        while (line := file.readline().decode()) != "\r\n":
            if not line:
                return None
            lines.append(line)
        sizes = [line[15:] for line in lines if line.lower().startswith("content-length:")]
        return "".join(lines), file.read(int(sizes[0]) if sizes else 0)
