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

    def __init__(self, stream: ByteStream, dialect: wire.Dialect) -> None:
        self._dialect = dialect
        self._stream = stream
        self._draft = Draft()
        self._head = wire.STREAM_HEAD
        self.plain = False

    async def emit(self, part: Output | Fault) -> None:
        if isinstance(part, Output):
            self._draft.add(part)
            piece = self._dialect.piece(part)
            if not self.plain:
                await self._send(piece)
        elif isinstance(part, HttpError):
            await self._fail(part)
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

    async def refuse(self, error: HttpError) -> None:
        await self._fail(self._dialect.refusal(error))

    async def _fail(self, error: HttpError) -> None:
        body = wire.error_body(error)
        if self._head:
            await self._stream.send(wire.response(error.status, body, error.headers))
        else:
            await self._send(self._dialect.error_event(body) + wire.STREAM_END)

    async def finish(self, prompt: Prompt) -> None:
        completion = self._draft.complete(prompt)
        if self.plain and self._head:
            await self._stream.send(self._dialect.whole(completion))
        else:
            await self._send(self._dialect.finish(completion))

    async def _send(self, data: bytes) -> None:
        head, self._head = self._head, b""
        await self._stream.send(head + data)
