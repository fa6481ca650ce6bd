"""The socket under one HTTP connection."""

import select
import ssl
from collections.abc import Iterable
from typing import Any

import anyio
import httpcore
from anyio.abc import ByteStream, SocketAttribute, SocketStream
from anyio.streams.tls import TLSStream

_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Socket(httpcore.AsyncNetworkBackend, httpcore.AsyncNetworkStream):
    """A network backend that makes one stream, and is that stream.

    httpcore's own backends enter a cancel scope for every read, and lose a socket that is
    cancelled during its TLS handshake. This one can always be closed by its owner. Reads and
    writes have no time-out: the caller has one deadline for the whole exchange.
    """

    _stream: ByteStream

    def __init__(self) -> None:
        self._tcp: SocketStream | None = None
        self.has_answered = False  # Whether a byte has come since the last write.

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            with anyio.move_on_after(timeout):
                self._stream = self._tcp = await anyio.connect_tcp(host, port)
                return self
        except (*_BROKEN, UnicodeError) as error:
            raise httpcore.ConnectError(_reason(error)) from None
        raise httpcore.ConnectTimeout

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            with anyio.move_on_after(timeout):
                self._stream = await TLSStream.wrap(
                    self._stream,
                    hostname=server_hostname,
                    ssl_context=ssl_context,
                    standard_compatible=False,
                )
                return self
        except (*_BROKEN, anyio.EndOfStream) as error:
            raise httpcore.ConnectError(_reason(error)) from error
        raise httpcore.ConnectTimeout

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._tcp is None:
            raise httpcore.ReadError("the socket is closed")
        try:
            data = await self._stream.receive(max_bytes)
        except anyio.EndOfStream:
            return b""
        except _BROKEN as error:
            raise httpcore.ReadError(_reason(error)) from None
        self.has_answered = True
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self.has_answered = False
        if buffer:
            try:
                await self._stream.send(buffer)
            except _BROKEN as error:
                raise httpcore.WriteError(_reason(error)) from None

    async def aclose(self) -> None:
        tcp, self._tcp = self._tcp, None
        if tcp is not None:
            # This waits for no peer, so it needs no deadline.
            with anyio.CancelScope(shield=True):
                await tcp.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._is_readable() if info == "is_readable" else None

    def _is_readable(self) -> bool:
        return self._tcp is None or is_readable(
            self._tcp.extra(SocketAttribute.raw_socket).fileno()
        )


def is_readable(descriptor: int) -> bool:
    """Whether a socket has bytes waiting, or is closed."""
    if descriptor < 0:
        return True
    if not hasattr(select, "poll"):  # Windows. Elsewhere select() fails past descriptor 1023.
        return bool(select.select([descriptor], [], [], 0)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _reason(error: BaseException) -> str:
    """Find the system's own words under anyio's wrappers."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif error.__cause__ is not None:
            error = error.__cause__
        else:
            return str(error) or "the peer closed the connection"
