"""A server on loopback that plays a script, in OpenAI's format and in Anthropic's."""

import json
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import anyio
import h11
from anyio.abc import SocketAttribute, SocketStream

from runtime.concurrency.hosting import Host, hosted
from runtime.errors import ClosedError
from runtime.testing import wire
from runtime.testing.answer import Answer, Ended
from runtime.testing.anthropic import MessagesDialect
from runtime.testing.faults import PlainJson
from runtime.testing.openai import ChatDialect
from runtime.testing.script import Player, Script

_HUNG_UP = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)


@dataclass(frozen=True, slots=True)
class Request:
    """A request as it arrived. Header names are in lower case; `body` is None if not JSON."""

    method: str
    path: str
    headers: Mapping[str, str] = field(repr=False)
    body: Any


class ScriptedServer(Player):
    """Serves `script` inside an `async with`. docs/testing.md describes scripts and faults.

    `requests` has every request, and `prompts` those that were not refused.
    """

    def __init__(
        self,
        script: Script | None = None,
        *,
        delay: float = 0,
        chunk_delay: float = 0,
        api_key: str | None = None,
        port: int = 0,
        strict: bool = False,
        record: bool = True,
    ) -> None:
        super().__init__(script, delay, chunk_delay, record)
        self._api_key = api_key
        self._port = port
        self._strict = strict
        self._base_url: str | None = None
        self._stack = AsyncExitStack()
        self.requests: list[Request] = []
        self.open_connections = 0
        self.open_streams = 0

    @property
    def base_url(self) -> str:
        if self._base_url is None:
            raise ClosedError("The server has not started. Enter it with `async with` first.")
        return self._base_url

    async def wait_for_no_connections(self) -> None:
        await self._changes.wait_until(lambda: not self.open_connections)

    async def wait_for_no_streams(self) -> None:
        await self._changes.wait_until(lambda: not self.open_streams)

    async def __aenter__(self) -> Self:
        self._base_url = await self._stack.enter_async_context(hosted(self._listen))
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._stack.__aexit__(*exception)

    async def _listen(self, host: Host[str]) -> None:
        listener = await anyio.create_tcp_listener(
            local_host="127.0.0.1", local_port=self._port, backlog=65535
        )
        async with listener, anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, self._converse)
            await host.serve(f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/v1")
            tasks.cancel_scope.cancel()

    async def _converse(self, stream: SocketStream) -> None:
        self.open_connections += 1
        try:
            async with stream, anyio.create_task_group() as tasks:
                # This task goes on reading during an answer, and so sees a hang-up at once.
                with suppress(*_HUNG_UP, h11.RemoteProtocolError):
                    while True:
                        request = await _read_request(stream)
                        tasks.start_soon(self._serve, request, stream, tasks.cancel_scope)
                tasks.cancel_scope.cancel()
        finally:
            self.open_connections -= 1
            self._changes.announce()

    async def _serve(
        self, request: Request, stream: SocketStream, connection: anyio.CancelScope
    ) -> None:
        if self._record:
            self.requests.append(request)
        self.open_streams += 1
        try:
            await self._answer(request, stream)
        except _HUNG_UP:
            connection.cancel()
        finally:
            self.open_streams -= 1
            self._changes.announce()
        if request.headers.get("connection", "").lower() == "close":
            connection.cancel()

    async def _answer(self, request: Request, stream: SocketStream) -> None:
        is_messages = request.path.endswith("/v1/messages")
        dialect: wire.Dialect = (MessagesDialect if is_messages else ChatDialect)(request.body)
        answer = Answer(stream, dialect)
        is_served = is_messages or request.path.endswith("/chat/completions")
        if request.method != "POST" or not is_served:
            served = "Only POST /v1/chat/completions and /v1/messages are served."
            return await answer.refuse(wire.refusal(404, served))
        if self._api_key and not dialect.has_key(request.headers, self._api_key):
            return await answer.refuse(wire.refusal(401, "Wrong API key.", "invalid_api_key"))
        try:
            prompt = dialect.read(self._strict)
        except ValueError as error:
            return await answer.refuse(wire.refusal(400, str(error)))
        except (AttributeError, LookupError, TypeError) as error:
            reason = f"The body is not a chat request: {error!r}."
            return await answer.refuse(wire.refusal(400, reason))
        try:
            parts = await self._begin(prompt)
            answer.plain = not request.body.get("stream") or PlainJson in map(type, parts)
            await self._play(parts, answer.emit)
        except Ended:
            pass
        except _HUNG_UP:
            raise
        except Exception as error:
            await answer.refuse(wire.as_http_error(error))
        else:
            await answer.finish(prompt)


async def _read_request(stream: SocketStream) -> Request:
    # h11 only parses. Answers are ready-made bytes, so each request takes a new parser.
    parser = h11.Connection(h11.SERVER)
    data = bytearray()
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            data += event.data
        else:
            parser.receive_data(await stream.receive())
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        body = None
    headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
    return Request(head.method.decode(), head.target.decode().partition("?")[0], headers, body)
