"""Responses that are sent piece by piece, and waits that end when the client leaves."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint
from sse_starlette.sse import EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

T = TypeVar("T")

KEEP_ALIVE = 15
# A client that takes nothing for this long is dropped, so that it pins no reply in memory.
STALL_TIMEOUT = 60
_BURST = 64


def media(media_type: str) -> dict[str, Any]:
    """Describe a streamed response to OpenAPI."""
    return {"content": {media_type: {}}}


def frame(data: object, name: str | None = None, event_id: str | None = None) -> bytes:
    """One server-sent event. Its JSON is ASCII, so no client can find a line break in it."""
    head = "" if name is None else f"id: {event_id}\nevent: {name}\n"
    return f"{head}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


async def first_of(work: Callable[[], Awaitable[T]], rival: Callable[[], Awaitable[T]]) -> T:
    """Run both. The first to return or raise decides, and the other is cancelled."""
    results: list[T | Exception] = []

    async def run(function: Callable[[], Awaitable[T]]) -> None:
        try:
            results.append(await function())
        except Exception as error:
            results.append(error)  # Raised outside, so that it is not wrapped in a group.
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, rival)
        await run(work)
    if isinstance(result := results[0], Exception):
        raise result
    return result


async def while_connected(receive: Receive, work: Callable[[], Awaitable[T]]) -> T:
    """Run `work`. If the client leaves first, cancel it and raise `ClientDisconnect`."""

    async def listen() -> T:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await first_of(work, listen)


async def _with_checkpoints(pieces: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    """Let other tasks run now and then. Sending a backlog to a fast client never waits."""
    async with aclosing(pieces):
        count = 0
        async for piece in pieces:
            yield piece
            count += 1
            if count % _BURST == 0:
                await checkpoint()


async def _send_in_time(send: Send, message: Message) -> None:
    with anyio.fail_after(STALL_TIMEOUT):
        await send(message)


class EventStream(EventSourceResponse):
    def __init__(self, frames: AsyncGenerator[bytes], grace: float) -> None:
        self._is_whole = False
        super().__init__(
            self._to_the_end(frames), sep="\n", ping=KEEP_ALIVE, shutdown_grace_period=grace
        )

    async def _to_the_end(self, frames: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
        async with aclosing(_with_checkpoints(frames)) as pieces:
            async for piece in pieces:
                yield piece
        self._is_whole = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_cut(message: Message) -> None:
            # The base ends a stream cleanly at shutdown, and OpenAI's clients would take half a
            # reply for the whole. With no last message, the server drops the connection.
            if self._is_whole or message.get("more_body", True):
                # The base's `send_timeout` would not cover the first message or the last.
                await _send_in_time(send, message)

        try:
            await super().__call__(scope, receive, send_unless_cut)
        except* TimeoutError:
            pass  # This is a group if a keep-alive and an event both timed out.


class TextStream(StreamingResponse):
    """Unlike its base class, it notices a disconnect even while it has nothing to send."""

    def __init__(self, pieces: AsyncGenerator[bytes]) -> None:
        self._pieces = _with_checkpoints(pieces)
        headers = {
            "Cache-Control": "no-store",
            "X-Accel-Buffering": "no",
            "X-Content-Type-Options": "nosniff",
        }
        super().__init__(self._pieces, headers=headers, media_type="text/plain")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        send_in_time = partial(_send_in_time, send)
        async with aclosing(self._pieces):
            with suppress(ClientDisconnect, OSError):
                await while_connected(receive, partial(self.stream_response, send_in_time))
        if self.background is not None:
            await self.background()
