"""The extra `fast`: a connection that feeds httptools' C parser straight from asyncio.

Waking a task costs about as much as parsing a chunk. So a stream's body is pushed to its reader
from inside the loop's callback, and the task that made the request sleeps until the end.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, cast
from urllib.parse import SplitResult

import aiohappyeyeballs
import anyio
import httptools
import sniffio

from runtime.transport.base import (
    KEEPALIVE_SECONDS,
    Connection,
    HttpRequest,
    NetworkFault,
    Origin,
    is_readable,
    network_error,
)
from runtime.transport.connections import HttpConnections
from runtime.values.model import PushingResponse

# A server may send at most this many bytes in a row that are not body, such as headers.
_MAX_OVERHEAD = 100 * 1024
# With more than this waiting for its reader, we stop reading, and TCP slows the server down.
_MAX_UNREAD = 256 * 1024
# A write is encrypted in one go, so a long request is sliced to let other streams be read.
_WRITE_BYTES = 256 * 1024


class FastConnections(HttpConnections):
    """Lends fast connections. A request through a proxy still uses the plain client."""

    def _make(
        self, origin: Origin, proxy: SplitResult | None, tls: ssl.SSLContext | None
    ) -> Connection:
        if proxy is not None:
            return super()._make(origin, proxy, tls)
        return _FastConnection(origin, tls if origin.scheme == "https" else None)


class _ResponseParser(asyncio.Protocol):
    """Parses what arrives. The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self.body: list[bytes] = []
        self.on_body = self.body.append
        self.is_broken = False
        self._unread = 0
        self._httptools: Any = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._take: Callable[[bytes, float], None] | None = None
        self._failure: Exception | None = None
        self.expect()

    def expect(self) -> None:
        self.status = self._overhead = 0
        self.headers: dict[str, str] = {}
        self.has_begun = self.has_ended = self.keeps_alive = False

    def more(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        return self._waiter

    def take_body(self) -> bytes:
        """Return the part of the body that has come since the last call."""
        if self._unread > _MAX_UNREAD and not self.is_broken:
            self.wire.resume_reading()
        data, self._unread = b"".join(self.body), 0
        self.body.clear()
        return data

    async def push_to(self, take: Callable[[bytes, float], None]) -> None:
        """Return when the response has ended or the connection has broken."""
        # The loop calls us in the context of whoever made the connection, which may have been
        # another session. Outside a task, anyio cannot tell the loop unless the context names it.
        context = copy_context()
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
        self._take = partial(cast(Callable[..., None], context.run), take)
        try:
            await self.more()
        finally:
            failure, self._failure, self._take = self._failure, None, None
        if failure is not None:
            raise failure

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # `wire` is always the TCP transport. With TLS, `_secure` replaces `transport`.
        self.transport = self.wire = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.has_begun = True
        try:
            self._httptools.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        body, take, waiter = self.body, self._take, self._waiter
        self._overhead = 0 if body else self._overhead + len(data)
        if self._overhead > _MAX_OVERHEAD:
            self.close()
        # A waiter that is done has been cancelled or has failed, though its task has yet to run.
        if take is None or waiter is None or waiter.done():
            self._keep_unread(len(data) if body else 0)
            return
        if body:
            data = b"".join(body)
            body.clear()
            try:
                take(data, self._loop.time())
            except Exception as error:
                self._failure = error
                self._wake()
        if self.has_ended or self.is_broken:
            self._wake()

    def _keep_unread(self, size: int) -> None:
        self._unread += size
        if self._unread > _MAX_UNREAD and not self.is_broken:
            # Not the TLS transport: if that is paused, uvloop drops what it holds at a hang-up.
            self.wire.pause_reading()
        self._wake()

    def eof_received(self) -> None:
        is_framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        self.has_ended |= bool(self.status) and not is_framed
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        if error is None and not self.is_broken:
            self.eof_received()  # uvloop skips it if a TLS peer hangs up with no close_notify.
        self.is_broken, self._httptools = True, None  # Break the reference cycle.
        self._wake()

    def close(self) -> None:
        self.is_broken = True
        self.transport.abort()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def on_message_begin(self) -> None:
        if self.has_ended:
            # If we took this for the next response, one session would get another's reply.
            raise ValueError("An answer to no request.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self._httptools.get_status_code()) < 200:
            self.headers = {}
        else:
            self.status = status

    def on_message_complete(self) -> None:
        self.has_ended, self.keeps_alive = bool(self.status), self._httptools.should_keep_alive()


class _FastConnection(PushingResponse):
    def __init__(self, origin: Origin, tls: ssl.SSLContext | None) -> None:
        self.origin = origin
        self.status = 0
        self.headers: dict[str, str] = {}
        self.is_reusable = False
        self._tls = tls
        self._peer = f"{origin.host}:{origin.port}"
        self._parser: _ResponseParser | None = None
        self._idle_since = 0.0

    @property
    def has_answered(self) -> bool:
        return self._parser is not None and self._parser.has_begun

    def has_expired(self) -> bool:
        is_old = time.monotonic() - self._idle_since > KEEPALIVE_SECONDS
        parser = self._parser
        # Bytes that the loop has yet to read would pass for the answer to the next request.
        return is_old or parser is None or parser.is_broken or _is_readable(parser.wire)

    async def _connect(self, timeout: float) -> _ResponseParser:
        loop, (_, host, port) = asyncio.get_running_loop(), self.origin
        try:
            with anyio.move_on_after(timeout):
                addresses = None
                with suppress(socket.gaierror):  # A numeric address needs no lookup thread.
                    numeric = socket.AI_NUMERICHOST
                    addresses = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, numeric)
                addresses = addresses or await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                link = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=0.25)
                if self._tls is not None:
                    return await _secure(link, self._tls, host)
                return (await loop.create_connection(_ResponseParser, sock=link))[1]
        except ssl.SSLCertVerificationError as error:
            raise network_error(NetworkFault.UNTRUSTED, self._peer, error) from None
        except (OSError, UnicodeError) as error:
            raise network_error(NetworkFault.UNREACHABLE, self._peer, error) from None
        raise network_error(NetworkFault.SLOW, self._peer)

    async def send(self, request: HttpRequest) -> None:
        self.is_reusable = False
        parser = self._parser = self._parser or await self._connect(request.connect_timeout)
        parser.expect()
        if not parser.is_broken:
            # A header cannot hold a line break, since `Route` refuses them.
            lines = "".join([f"{name}: {value}\r\n" for name, value in request.headers.items()])
            head = f"POST {request.target} HTTP/1.1\r\n{lines}\r\n"
            parser.transport.write(head.encode("ascii") + request.body[:_WRITE_BYTES])
        for start in range(_WRITE_BYTES, len(request.body), _WRITE_BYTES):
            await anyio.lowlevel.checkpoint()
            if parser.is_broken or parser.wire.is_closing():
                break
            parser.transport.write(request.body[start : start + _WRITE_BYTES])
        while not parser.status:
            if parser.is_broken:
                raise network_error(NetworkFault.BROKEN, self._peer, "no whole HTTP answer came")
            await parser.more()
        self.status, self.headers = parser.status, parser.headers

    async def read(self) -> bytes:
        parser = self._parser
        assert parser is not None
        while not parser.body:
            if parser.has_ended:
                # If the server answered before it had read the whole request, the rest is still
                # in our buffer, and the connection cannot be reused.
                is_sound = not parser.is_broken and not (
                    parser.transport.get_write_buffer_size() or parser.wire.get_write_buffer_size()
                )
                self.is_reusable = is_sound and parser.keeps_alive
                self._idle_since = time.monotonic()
                return b""
            if parser.is_broken:
                raise network_error(NetworkFault.CUT, self._peer, "no whole HTTP answer came")
            await parser.more()
        return parser.take_body()

    async def push_to(self, take: Callable[[bytes, float], None]) -> None:
        parser = self._parser
        assert parser is not None
        if parser.body:
            take(await self.read(), asyncio.get_running_loop().time())
        if not (parser.has_ended or parser.is_broken):
            await parser.push_to(take)

    async def aclose(self) -> None:
        if self._parser is not None:
            self._parser.close()
            # asyncio closes the socket in the loop's next step.
            await anyio.lowlevel.cancel_shielded_checkpoint()


async def _secure(link: socket.socket, tls: ssl.SSLContext, host: str) -> _ResponseParser:
    """Connect in two steps, since only that gives the transport under TLS."""
    loop, parser = asyncio.get_running_loop(), _ResponseParser()
    # Nothing that comes before the handshake may reach the parser.
    wire, _ = await loop.create_connection(asyncio.Protocol, sock=link)
    if wire.is_closing():
        raise ConnectionResetError("the peer closed the connection")
    parser.connection_made(wire)
    secured = await loop.start_tls(wire, parser, tls, server_hostname=host)
    if secured is None:
        raise ConnectionResetError("the peer closed the connection")
    parser.transport = secured
    return parser


def _is_readable(wire: asyncio.Transport) -> bool:
    return wire.is_closing() or is_readable(wire.get_extra_info("socket").fileno())
