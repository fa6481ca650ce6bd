"""One request to a model server and its answer, under time-outs, whatever the provider."""

from codecs import BOM_UTF8
from dataclasses import dataclass
from typing import Any, Protocol

import anyio

from runtime.errors import ErrorKind, ModelError, too_long
from runtime.models.decompressing import decompressed
from runtime.models.faults import classify
from runtime.models.route import Route
from runtime.models.sse import SseDecoder
from runtime.models.wire import parse
from runtime.values.model import Completion, Connections, PushingResponse, Response

_MAX_ERROR_BYTES = 64 * 1024
_ENVELOPE_BYTES = 64 * 1024
_ESCAPED_SIZE = 6  # JSON may write one byte as \u0000.
_ERROR_BODY_WAIT = 5.0
_USAGE_WAIT = 5.0  # After the finish reason.
_BODY_END_WAIT = 0.5  # After the last event. Only a body read to its end frees the connection.


@dataclass(frozen=True, slots=True)
class Timeouts:
    connect: float
    first_token: float
    progress: float


class ReportedError(Exception):
    """A reader met an error, or something that is no reply, inside a successful response."""

    def __init__(self, body: Any) -> None:
        super().__init__()  # The body may hold a key, so it stays out of `args`.
        self.body = body


class Reader(Protocol):
    """Understands one provider's answers, with no I/O."""

    is_whole: bool
    """The model has finished, though usage or an error may follow."""
    is_over: bool
    """The last event has come."""

    def event(self, name: str, data: str) -> bool:
        """Take one event of a stream. Return whether the reply advanced."""

    def document(self, body: Any) -> None:
        """Take an answer that came in one piece: parsed JSON, or else its text."""


class ReplyReader(Reader, Protocol):
    def completion(self) -> Completion:
        """Return the reply, or raise `ModelError` if it is not whole."""


class Exchange:
    """Sends one request and feeds the response to a reader, which judges if it was complete."""

    def __init__(self, route: Route, timeouts: Timeouts, reader: Reader, max_bytes: int) -> None:
        self._route = route
        self._timeouts = timeouts
        self._reader = reader
        self._max_bytes = max_bytes
        self._max_wire_bytes = max_bytes * _ESCAPED_SIZE + _ENVELOPE_BYTES
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeouts.first_token)
        self._decoder = SseDecoder(self._max_wire_bytes)
        self._has_advanced = False
        self._next_move = float("-inf")

    async def run(self, connections: Connections, body: bytes) -> None:
        route = self._route
        if key := route.renewed_key:
            # Only this request's copy has the token, so a new token is no new endpoint.
            value = await key.fetch(self._timeouts.first_token)
            route = route.with_secret_header(key.header, value)
        status, headers = 200, {}
        error_body = bytearray()
        reported = None
        with self._scope:
            async with connections.post(
                route.url, route.headers, body, connect_timeout=self._timeouts.connect
            ) as response:
                status, headers = response.status, dict(response.headers)
                try:
                    if 200 <= status < 300:
                        await self._read_answer(decompressed(response))
                    else:
                        await self._read_error(decompressed(response), error_body)
                except ReportedError as error:
                    reported = [error.body]
        # Raised out here, so that no error's context holds the server's unredacted words.
        if reported:
            raise classify(route, status, headers, reported)
        if not 200 <= status < 300:
            raise classify(route, status, headers, parse(error_body.decode("utf-8-sig", "replace")))
        if self._scope.cancelled_caught and not self._reader.is_whole:
            raise self._timed_out()

    async def _read_error(self, response: Response, body: bytearray) -> None:
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _ERROR_BODY_WAIT)
        try:
            while len(body) < _MAX_ERROR_BYTES and (chunk := await response.read()):
                body += chunk
        except ModelError:
            pass  # Report the HTTP status, which says more than a broken connection does.

    async def _read_answer(self, response: Response) -> None:
        # Servers send the wrong Content-Type, so the first bytes decide between JSON and events.
        # Either may begin with blank lines, which servers send as a keep-alive.
        head = b""
        while BOM_UTF8.startswith(head):
            if not (chunk := await response.read()):
                return
            head = (head + chunk).lstrip()
        if head.removeprefix(BOM_UTF8).startswith((b"{", b"[", b"<")):
            await self._read_document(response, bytearray(head))
        else:
            await self._read_events(response, head)

    async def _read_document(self, response: Response, body: bytearray) -> None:
        while len(body) <= self._max_wire_bytes and (chunk := await response.read()):
            body += chunk
        if len(body) > self._max_wire_bytes:
            raise too_long(self._max_bytes)
        self._reader.document(parse(body.decode("utf-8-sig", "replace")))

    async def _read_events(self, response: Response, chunk: bytes) -> None:
        pushing = response if isinstance(response, PushingResponse) else None
        while chunk:
            self._take_events(chunk, anyio.current_time())
            if pushing:
                await pushing.push_to(self._take_events)
            try:
                chunk = await response.read()
            except ModelError:
                if self._reader.is_whole:
                    return
                raise

    def _take_events(self, chunk: bytes, now: float) -> None:
        reader = self._reader
        if reader.is_over:
            return
        advanced = False
        for name, data, _ in self._decoder.feed(chunk):
            advanced |= reader.event(name, data)
            if reader.is_over:
                self._scope.deadline = now + _BODY_END_WAIT
                return
        if not advanced:
            return
        if reader.is_whole:
            self._scope.deadline = now + min(self._timeouts.progress, _USAGE_WAIT)
        elif now >= self._next_move:
            # Moving the deadline resets a timer, which is too costly to do for each chunk. So we
            # set it a little late, and leave it alone for that long.
            patience = self._timeouts.progress
            self._has_advanced = True
            self._next_move = now + min(patience / 20, 1.0)
            self._scope.deadline = self._next_move + patience

    def _timed_out(self) -> ModelError:
        if self._has_advanced:
            what, option = f"stalled for {self._timeouts.progress:g} s", "progress_timeout"
        else:
            what, option = (
                f"gave no token in {self._timeouts.first_token:g} s",
                "first_token_timeout",
            )
        return ModelError(
            f"{self._route.base_url} {what}. If the model is that slow, raise {option}.",
            kind=ErrorKind.TIMEOUT,
        )
