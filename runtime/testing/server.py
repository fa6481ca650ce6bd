"""A server on loopback that plays a script, in OpenAI's two formats and in Anthropic's."""

import json
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import anyio
import h11
from anyio.abc import SocketAttribute, SocketStream

from runtime.concurrency.hosting import Host, hosted
from runtime.errors import ClosedError
from runtime.testing import wire
from runtime.testing.anthropic import AnthropicFormat
from runtime.testing.faults import PlainJson
from runtime.testing.openai import OpenAIFormat
from runtime.testing.response import ResponseEndedError, ResponseWriter
from runtime.testing.responses import ResponsesFormat
from runtime.testing.script import ModelScript, ScriptPlayer

_DISCONNECTED = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)
_FORMATS: dict[str, Callable[[Any], wire.ProviderFormat]] = {
    "/chat/completions": OpenAIFormat,
    "/responses": ResponsesFormat,
    "/v1/messages": AnthropicFormat,
}


@dataclass(frozen=True, slots=True)
class RecordedRequest:
    """An HTTP request as a `ScriptedServer` received it.

    Attributes:
        method: The HTTP method, such as "POST".
        path: The path, without its query.
        headers: The headers, with their names in lower case.
        body: The parsed JSON body, or None if the body was not JSON.
    """

    method: str
    path: str
    headers: Mapping[str, str] = field(repr=False)
    body: Any


class ScriptedServer(ScriptPlayer):
    """A model server for tests, which plays a script on 127.0.0.1 inside an `async with`.

    Give its `base_url` to `OpenAIChat`, `OpenAIResponses` or `AnthropicMessages`: it answers all.

    Args:
        script: What to answer, as for `ScriptedModel`. A step can also have the faults `HttpError`,
            `Cut`, `EndEarly`, `Stall` and `PlainJson`. A `ModelError` is sent as the HTTP error
            of its kind, and any other exception as a 500.
        delay: The seconds before each step begins.
        chunk_delay: The seconds between the pieces of a reply.
        api_key: If it is given, a request without this key gets a 401.
        port: The port to listen on. With 0, a free one is taken.
        strict: Whether a prompt that a strict provider would refuse gets a 400.
        record: Whether to fill `requests` and `prompts`. Turn it off for a load run.

    Attributes:
        requests: Every request, including those that were refused. Each has `method`, `path`,
            `headers` and the JSON `body`.
        prompts: The `Prompt` of each request that was not refused.
        open_connections: The number of client connections that are open.
        open_streams: The number of responses that are under way.

    Raises:
        InvalidInputError: The script has something that cannot be played, or a delay is negative.
    """

    def __init__(
        self,
        script: ModelScript | None = None,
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
        self.requests: list[RecordedRequest] = []
        self.open_connections = 0
        self.open_streams = 0

    @property
    def base_url(self) -> str:
        """The URL to give to a model. Before the server has started, it raises `ClosedError`."""
        if self._base_url is None:
            raise ClosedError("The server has not started. Enter it with `async with` first.")
        return self._base_url

    async def wait_for_no_connections(self) -> None:
        """Wait until no client connection is open."""
        await self._wait_until(lambda: not self.open_connections)

    async def wait_for_no_streams(self) -> None:
        """Wait until no response is under way. Idle connections may still be open."""
        await self._wait_until(lambda: not self.open_streams)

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
            tasks.start_soon(listener.serve, self._serve_connection)
            await host.serve(f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/v1")
            tasks.cancel_scope.cancel()

    async def _serve_connection(self, stream: SocketStream) -> None:
        self.open_connections += 1
        try:
            async with stream, anyio.create_task_group() as tasks:
                # Keep reading during a response, to see at once if the client hangs up.
                with suppress(*_DISCONNECTED, h11.RemoteProtocolError):
                    while True:
                        request = await _read_request(stream)
                        tasks.start_soon(self._serve_request, request, stream, tasks.cancel_scope)
                tasks.cancel_scope.cancel()
        finally:
            self.open_connections -= 1
            self._notify_waiters()

    async def _serve_request(
        self, request: RecordedRequest, stream: SocketStream, connection: anyio.CancelScope
    ) -> None:
        if self._record:
            self.requests.append(request)
        self.open_streams += 1
        try:
            await self._respond(request, stream)
        except _DISCONNECTED:
            connection.cancel()
        finally:
            self.open_streams -= 1
            self._notify_waiters()
        if request.headers.get("connection", "").lower() == "close":
            connection.cancel()

    async def _respond(self, request: RecordedRequest, stream: SocketStream) -> None:
        served_as = next((f for path, f in _FORMATS.items() if request.path.endswith(path)), None)
        provider = (served_as or OpenAIFormat)(request.body)
        writer = ResponseWriter(stream, provider)
        if request.method != "POST" or not served_as:
            served = "Only POST /v1/chat/completions, /v1/responses and /v1/messages are served."
            return await writer.refuse(wire.refusal(404, served))
        if self._api_key and not provider.has_api_key(request.headers, self._api_key):
            return await writer.refuse(wire.refusal(401, "Wrong API key.", "invalid_api_key"))
        try:
            prompt = provider.read_prompt(self._strict)
        except wire.RefusedError as error:
            return await writer.refuse(wire.refusal(400, str(error), error.code))
        except ValueError as error:
            return await writer.refuse(wire.refusal(400, str(error)))
        except (AttributeError, LookupError, TypeError) as error:
            reason = f"The body is not a chat request: {error!r}."
            return await writer.refuse(wire.refusal(400, reason))
        try:
            parts = await self._begin_call(prompt)
            writer.as_json = not request.body.get("stream") or PlainJson in map(type, parts)
            await self._play(parts, writer.emit)
        except ResponseEndedError:
            pass
        except _DISCONNECTED:
            raise
        except Exception as error:
            await writer.refuse(wire.as_http_error(error))
        else:
            await writer.finish(prompt)


async def _read_request(stream: SocketStream) -> RecordedRequest:
    # Responses are sent without h11, which would wait for one before it parsed a second request.
    # So each request gets a new parser.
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
    return RecordedRequest(
        head.method.decode(), head.target.decode().partition("?")[0], headers, body
    )
