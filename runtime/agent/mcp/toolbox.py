"""Give a turn the tools of its agent's MCP servers, as ordinary `Tool`s.

A tool's name follows from the agent and from the server's own name for it, and never from what
else is listed. Otherwise a call that was approved for one server could run on another, because the
first was down by then.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import anyio

from runtime.actors.supervisor import Supervisor
from runtime.agent.mcp.contract import ListedTool, LostError, UnavailableError
from runtime.agent.mcp.pool import ConnectionPool
from runtime.agent.mcp.server import Address, McpServer
from runtime.agent.signatures import ToolContext
from runtime.agent.tool import Tool, ToolError
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ClosedError, InvalidInputError
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits

logger = logging.getLogger("runtime")

NOT_REACHED = "This call was not run, because the tool's server is unavailable. It had no effect."
_LOST = "The tool's server went away during the call. It may or may not have taken effect."
_MAX_NAME_CHARS = 64


def prefixes_of(servers: Sequence[McpServer]) -> list[str]:
    if len(servers) == 1 and servers[0].name is None:
        return [""]
    names = [server.name or f"mcp{place}" for place, server in enumerate(servers, 1)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidInputError(f"Two MCP servers are named {twice!r}. Rename one.")
    return [f"{name}__" for name in names]


def safe_name(prefix: str, name: str, taken: Collection[str]) -> str:
    """A name that must be changed ends with a hash of the original, which keeps it distinct."""
    safe = prefix + re.sub("[^A-Za-z0-9_-]", "_", name)
    if name and safe == prefix + name and len(safe) <= _MAX_NAME_CHARS and safe not in taken:
        return safe
    suffix = f"_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return safe[: _MAX_NAME_CHARS - len(suffix)] + suffix


class McpTools:
    """The MCP connections of one runtime. It starts nothing until an agent has a server."""

    def __init__(self, actors: Supervisor, limits: Limits) -> None:
        self._remote = ConnectionPool(actors, limits, "max_mcp_connections")
        self._local = ConnectionPool(actors, limits, "max_mcp_processes")

    async def toolbox(
        self, own: Mapping[str, Tool], servers: Sequence[McpServer], key: SessionKey, insist: bool
    ) -> Mapping[str, Tool]:
        """Return `own`, and then the tools of each server that is up.

        A turn that may have calls left to run should `insist` on trying servers that were down.
        """
        lists: dict[int, Sequence[ListedTool]] = {}

        async def fetch(place: int) -> None:
            try:
                address = await _address_for(servers[place], key)
                async with self._pool(address).borrow(address, key, insist=insist) as connection:
                    lists[place] = await connection.tools()
            except (UnavailableError, ClosedError):
                pass  # The cause was logged where it was found.

        async with anyio.create_task_group() as tasks:
            for place in range(len(servers)):
                tasks.start_soon(fetch, place)
        prefixes = prefixes_of(servers)
        toolbox = _Toolbox(own, tuple(p for at, p in enumerate(prefixes) if at not in lists))
        for place, listed in sorted(lists.items()):
            server = servers[place]
            if unknown := server._named_tools().difference(tool.name for tool in listed):
                _warn_of_unknown_names(server._label, frozenset(unknown))
            for tool in listed:
                if server._offers(tool.name):
                    name = safe_name(prefixes[place], tool.name, own)
                    toolbox.setdefault(name, self._tool(server, name, tool))
        return toolbox

    def _tool(self, server: McpServer, name: str, listed: ListedTool) -> Tool:
        return Tool.from_schema(
            name,
            listed.description,
            listed.schema,
            call=partial(self._call, server, listed.name),
            timeout=server.timeout,
            max_result_chars=server.max_result_chars,
            repeatable=server._is_repeatable(listed.name),
            approval=server._approval_of(listed.name),
        )

    async def _call(
        self, server: McpServer, name: str, arguments: dict[str, Any], context: ToolContext
    ) -> object:
        key = context.key
        # A call that provably did not run is sent again, since the server may have restarted.
        for _ in range(2):
            try:
                # Asked for anew, because a token can expire during a turn.
                address = await _address_for(server, key)
                async with self._pool(address).borrow(address, key, insist=True) as connection:
                    parts = await connection.call(key, name, arguments)
                return parts[0] if len(parts) == 1 else parts
            except UnavailableError:
                continue
            except LostError:
                raise ToolError(_LOST) from None
        raise ToolError(NOT_REACHED)

    def _pool(self, address: Address) -> ConnectionPool:
        return self._remote if isinstance(address.target, str) else self._local


async def _address_for(server: McpServer, key: SessionKey) -> Address:
    try:
        with anyio.fail_after(server.connect_timeout), contain_cancellation():
            return await server._address_for(key)
    except Exception as error:
        # The text of the host's own error might quote a credential.
        reason = str(error) if isinstance(error, InvalidInputError) else type(error).__name__
        logger.warning("The MCP server %s got no credentials in %r: %s", server._label, key, reason)
    raise UnavailableError


@lru_cache(maxsize=256)
def _warn_of_unknown_names(label: str, names: frozenset[str]) -> None:
    """The cache makes it once, and not in every turn."""
    logger.warning("The MCP server %s has no tools named %s", label, sorted(names))


async def _not_reached(arguments: dict[str, Any], context: ToolContext) -> None:
    raise ToolError(NOT_REACHED)


_UNREACHABLE = Tool.from_schema("unreachable", "", {"type": "object"}, call=_not_reached)


class _Toolbox(dict[str, Tool]):
    """The tools of a server that is down are not offered, but a call to one is told the cause."""

    def __init__(self, own: Mapping[str, Tool], down_prefixes: tuple[str, ...]) -> None:
        super().__init__(own)
        self._down_prefixes = down_prefixes

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(name, _UNREACHABLE if name.startswith(self._down_prefixes) else default)
