"""An MCP server on the official SDK. It uses stdio, or HTTP on the socket that its argument names.

Over HTTP, /mcp speaks the newer era, and /old refuses it as a server of the older one would.
"""

import os
import socket
import sys

import anyio
import mcp_types as types
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from starlette.responses import PlainTextResponse

NEW_ERA = "2026-07-28"
NAMES = ["whoami", "pid", "hang", "await_hang", "grow", "refuse", "count", "a.b", "a/b", "x" * 70]
bus, grown, counts, hanging = InMemorySubscriptionBus(), {}, {}, anyio.Semaphore(0)


def caller(ctx):
    return (
        ctx.request.headers.get("authorization", "") if ctx.request else os.environ.get("KEY", "")
    )


async def list_tools(ctx, params):
    names, start = NAMES + grown.get(caller(ctx), []), int((params and params.cursor) or 0)
    return types.ListToolsResult(
        tools=[types.Tool(name=n, input_schema={"type": "object"}) for n in names[start:][:4]],
        next_cursor=str(start + 4) if start + 4 < len(names) else None,
    )


async def call_tool(ctx, params):
    text, who = params.name, caller(ctx)
    match params.name:
        case "whoami" | "refuse":
            text = f"{who} in {ctx.protocol_version}"
        case "pid":
            text = str(os.getpid())
        case "count":
            counts[who] = counts.get(who, 0) + 1
            text = str(counts[who])
        case "hang":
            hanging.release()
            await anyio.sleep_forever()
        case "await_hang":
            await hanging.acquire()
        case "grow":
            grown[who] = ["added"]
            if ctx.protocol_version == NEW_ERA:
                await bus.publish(ToolsListChanged())
            else:
                await ctx.session.send_tool_list_changed()
    content = [types.TextContent(type="text", text=text)]
    return types.CallToolResult(content=content, is_error=params.name == "refuse")


server = Server(
    "desk",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_subscriptions_listen=ListenHandler(bus),
)
inner = server.streamable_http_app()


async def app(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    if b"wrong" in headers.get(b"authorization", b""):
        return await PlainTextResponse("No.", 401)(scope, receive, send)
    if scope.get("path") == "/old":
        if headers.get(b"mcp-protocol-version") == NEW_ERA.encode():
            return await PlainTextResponse("No session.", 400)(scope, receive, send)
        scope = {**scope, "path": "/mcp"}
    if scope.get("path") == "/keyed":
        if scope["query_string"] != b"key=SECRET-in-query":
            return await PlainTextResponse("No.", 401)(scope, receive, send)
        scope = {**scope, "path": "/mcp"}
    return await inner(scope, receive, send)


async def main():
    if sys.argv[1:]:
        listener = socket.socket(fileno=int(sys.argv[1]))
        await uvicorn.Server(uvicorn.Config(app, log_level="critical")).serve([listener])
    else:
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
