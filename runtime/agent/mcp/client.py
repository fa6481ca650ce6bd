"""The official SDK's client, over either transport and in either era of the protocol."""

import logging
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from importlib.metadata import version
from typing import Any, NoReturn, TextIO, cast

import anyio
import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from runtime.agent.mcp.contract import ListedTool, LostError, UnavailableError
from runtime.agent.mcp.results import parts_of
from runtime.agent.mcp.server import Address
from runtime.agent.signatures import schema_parameters
from runtime.agent.tool import ToolError
from runtime.errors import InvalidInputError
from runtime.values.attachments import Attachment

logger = logging.getLogger("runtime")

_MAX_TOOLS = 1000
_RELISTEN_SECONDS = 10.0
_IDENTITY = types.Implementation(name="session-runtime", version=version("session-runtime"))
_ssl_context = cache(httpx2.create_ssl_context)


class McpClient:
    """`on_change` is called when the list of tools changes, and `on_exit` when a program ends."""

    _client: Client

    def __init__(
        self,
        address: Address,
        max_message_bytes: int,
        on_change: Callable[[], None],
        on_exit: Callable[[], None],
    ) -> None:
        self._address = address
        self._max_message_bytes = max_message_bytes
        self._on_change = on_change
        self._on_exit = on_exit
        # The SDK's errors leave this out, and it is what tells a wrong key from an outage.
        self._status = 200

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        target = self._address.target
        self._client = Client(
            self._http(target) if isinstance(target, str) else self._stdio(target),
            message_handler=self._on_message,
            client_info=_IDENTITY,
            cache=None,
            # The check comes after the tool has run, so it could only lose the result.
            validate_tool_results=False,
        )
        async with self._client:
            yield

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        async def on_request(request: httpx2.Request) -> None:
            request.url = _UnloggedUrl(request.url)

        async def on_response(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._status = response.status_code

        async with (
            httpx2.AsyncClient(
                headers=dict(self._address.credentials),
                verify=_ssl_context(),
                # Every call has its own time limit, and the connection bounds their number.
                timeout=httpx2.Timeout(None, connect=self._address.connect_timeout),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=8),
                event_hooks={"request": [on_request], "response": [on_response]},
            ) as http,
            streamable_http_client(
                cast(str, _UnloggedUrl(url)),
                http_client=http,
                max_sse_event_size=self._max_message_bytes,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _stdio(self, command: tuple[str, ...]) -> AsyncIterator[Any]:
        """The SDK tells of a program's end only by failing the next call, so watch its output."""
        parameters = StdioServerParameters(
            command=command[0],
            args=[*command[1:]],
            env=dict(self._address.credentials),
            cwd=self._address.cwd,
        )
        async with AsyncExitStack() as stack:
            # `sys.stderr` may have been replaced by something that is not a file.
            process = stdio_client(parameters, cast(TextIO, sys.__stderr__))
            output, requests = await stack.enter_async_context(process)
            send, receive = anyio.create_memory_object_stream[Any]()
            stack.enter_context(send)
            stack.enter_context(receive)

            async def forward() -> None:
                with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in output:
                        await send.send(message)
                    self._on_exit()

            tasks = await stack.enter_async_context(anyio.create_task_group())
            tasks.start_soon(forward)
            yield receive, requests
            tasks.cancel_scope.cancel()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def listen(self, on_gap: Callable[[], None]) -> None:
        """Subscribe to changes of the list. Servers of the older era send them unasked.

        Nothing is replayed, so `on_gap` is called whenever a change may have been missed.
        """
        client, tools = self._client, self._client.server_capabilities.tools
        if client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
            while True:
                with suppress(MCPError, SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as changes:
                        on_gap()
                        async for _ in changes:
                            self._on_change()
                on_gap()
                await anyio.sleep(_RELISTEN_SECONDS)

    async def list_tools(self) -> list[ListedTool]:
        """Return the tools of all pages, sorted by name."""
        found: dict[str, types.Tool] = {}
        cursor = None
        while self._client.server_capabilities.tools is not None:
            page = await self._client.list_tools(cursor=cursor)
            found.update((tool.name, tool) for tool in page.tools)
            if len(found) > _MAX_TOOLS:
                raise UnavailableError(f"It lists more than {_MAX_TOOLS} tools.")
            if not (cursor := page.next_cursor):
                break
        tools = []
        for name, tool in sorted(found.items()):
            # Some providers refuse an object with no `properties`.
            schema = {"type": "object", "properties": {}, **tool.input_schema}
            try:
                schema_parameters("", schema)
            except InvalidInputError:
                label = self._address.label
                logger.warning("The tool %r of the MCP server %s has a bad schema", name, label)
            else:
                tools.append(ListedTool(name, tool.description or tool.title or "", schema))
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> list[str | Attachment]:
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            self._raise_for(error)
        text, attachments = parts_of(result)
        if result.is_error:
            raise ToolError(self._address.redact(text) or "The tool failed.")
        return [text, *attachments] if text or not attachments else [*attachments]

    def _raise_for(self, error: Exception) -> NoReturn:
        reason = self.describe(error)
        # The same cause can end an attempt to resume the reply of a call that did run.
        was_not_sent = str(error).startswith("HTTP request failed") and isinstance(
            error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout
        )
        if was_not_sent or isinstance(error, SessionNotFoundError):
            raise UnavailableError(reason) from None
        if isinstance(error, ConnectionClosedError):
            raise LostError(reason) from None
        raise ToolError(
            f"The call failed, and may or may not have taken effect. {reason}"
        ) from None

    def describe(self, error: BaseException) -> str:
        """Say what went wrong in one line, which holds no credential."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, OSError):  # Its text quotes the command.
            text = f"{error.strerror}."
        elif isinstance(error, MCPError | UnavailableError):
            text = str(error)
        else:  # A validation error quotes what it was given, cut where `redact` cannot find it.
            text = type(error).__name__
        status = f" (HTTP {self._status})" if self._status >= 400 else ""
        return " ".join(self._address.redact(text).split())[:1000] + status


class _UnloggedUrl(httpx2.URL):
    """httpx2 and the SDK log URLs whole, and many servers take a key in the path or the query."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}/..."

    __repr__ = __str__
