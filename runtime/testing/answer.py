"""One HTTP answer of the scripted server."""

import math

import anyio
from anyio.abc import ByteStream

from runtime.testing import wire
from runtime.testing.faults import Cut, EndEarly, Fault, HttpError, Stall
from runtime.testing.script import Draft, Output
from runtime.values.model import Prompt


class Ended(Exception):
    """A fault ended the answer before its script did."""


class Answer:
    """Writes parts to a socket. The head waits for the first, so that a status can be scripted."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._draft = Draft()
        self._head = wire.STREAM_HEAD
        self.plain = False

    async def emit(self, part: Output | Fault) -> None:
        if isinstance(part, Output):
            index = len(self._draft.calls)
            self._draft.add(part)
            if not self.plain:
                await self._send(wire.delta(part, index))
        elif isinstance(part, HttpError):
            await self.fail(part)
            raise Ended
        elif isinstance(part, EndEarly):
            await self._send(wire.STREAM_END)
            raise Ended
        elif isinstance(part, Cut):
            raise anyio.BrokenResourceError
        elif isinstance(part, Stall):
            if self._head:
                await self._send(b"")
            while True:
                await anyio.sleep(part.keep_alive or math.inf)
                await self._send(wire.chunk(b": keep-alive\n\n"))

    async def fail(self, error: HttpError) -> None:
        body = wire.error_body(error)
        if self._head:
            await self._stream.send(wire.response(error.status, body, error.headers))
        else:
            await self._send(wire.event(body) + wire.STREAM_END)

    async def finish(self, prompt: Prompt) -> None:
        completion = self._draft.complete(prompt)
        if self.plain and self._head:
            await self._stream.send(wire.whole(completion))
        else:
            await self._send(wire.finish(completion))

    async def _send(self, data: bytes) -> None:
        head, self._head = self._head, b""
        await self._stream.send(head + data)
