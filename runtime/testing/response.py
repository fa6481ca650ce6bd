"""Write one HTTP response of the scripted server."""

import math

import anyio
from anyio.abc import ByteStream

from runtime.testing import wire
from runtime.testing.faults import Cut, EndEarly, HttpError, Stall, WireFault
from runtime.testing.script import ReplyPart, ScriptedReply
from runtime.values.model import Prompt


class ResponseEndedError(Exception):
    """A fault ended the response before the end of its step."""


class ResponseWriter:
    """Writes the parts of one step to a socket.

    The status line and headers are held back until the first part, so that a script can still
    choose an error status. With `as_json`, the reply is sent as one JSON body and not as a stream.
    """

    def __init__(self, stream: ByteStream, provider: wire.ProviderFormat) -> None:
        self._format = provider
        self._stream = stream
        self._reply = ScriptedReply()
        self._unsent_head = wire.STREAM_HEAD
        self.as_json = False

    async def emit(self, part: ReplyPart | WireFault) -> None:
        if isinstance(part, ReplyPart):
            self._reply.add(part)
            piece = self._format.encode_part(part)
            if not self.as_json:
                await self._send(piece)
        elif isinstance(part, HttpError):
            await self._send_error(part)
            raise ResponseEndedError
        elif isinstance(part, EndEarly):
            await self._send(wire.STREAM_END)
            raise ResponseEndedError
        elif isinstance(part, Cut):
            raise anyio.BrokenResourceError
        elif isinstance(part, Stall):
            if self._unsent_head:
                await self._send(b"")
            while True:
                await anyio.sleep(part.keep_alive or math.inf)
                await self._send(wire.chunk(b": keep-alive\n\n"))

    async def refuse(self, error: HttpError) -> None:
        """Send one of the server's own errors, in the provider's format."""
        await self._send_error(self._format.translate_error(error))

    async def _send_error(self, error: HttpError) -> None:
        body = wire.error_body(error)
        if self._unsent_head:
            await self._stream.send(wire.response(error.status, body, error.headers))
        else:
            await self._send(self._format.encode_error_event(body) + wire.STREAM_END)

    async def finish(self, prompt: Prompt) -> None:
        completion = self._reply.complete(prompt)
        if self.as_json and self._unsent_head:
            await self._stream.send(self._format.encode_json_response(completion))
        else:
            await self._send(self._format.encode_stream_end(completion))

    async def _send(self, data: bytes) -> None:
        head, self._unsent_head = self._unsent_head, b""
        await self._stream.send(head + data)
