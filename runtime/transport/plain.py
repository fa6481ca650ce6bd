"""The default HTTP client: one bare connection of httpcore, the transport under httpx.

It runs on any event loop and through proxies. It keeps no cookies and follows no redirect.
"""

import logging
import ssl
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self
from urllib.parse import SplitResult, unquote_to_bytes

import anyio
import httpcore
from anyio.abc import ByteStream, SocketAttribute, SocketStream
from anyio.streams.tls import TLSStream

from runtime.errors import ErrorKind, ModelError
from runtime.transport.base import (
    KEEPALIVE_SECONDS,
    HttpRequest,
    NetworkFault,
    Origin,
    is_readable,
    network_error,
)
from runtime.transport.proxies import PROXY_PORTS

_FAULTS = (
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    httpcore.TimeoutException,
)
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


# httpcore's debug log quotes headers and proxy passwords, so our requests are kept out of it.
_is_ours = ContextVar("is_ours", default=False)

for _name in ("httpcore.http11", "httpcore.socks"):
    logging.getLogger(_name).addFilter(lambda record: not _is_ours.get())


@contextmanager
def _unlogged() -> Iterator[None]:
    """Silence httpcore's log in this task only. The application's own requests are still logged."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


class _Body:
    """A request's body. httpcore's own is a generator, which a cancelled write abandons."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._is_sent = False

    def __aiter__(self) -> Self:
        self._is_sent = False
        return self

    async def __anext__(self) -> bytes:
        if self._is_sent:
            raise StopAsyncIteration
        self._is_sent = True
        return self._data


class PlainConnection:
    """A `Connection` through httpcore. It connects on its first `send`."""

    def __init__(
        self, origin: Origin, proxy: SplitResult | None, tls: ssl.SSLContext | None
    ) -> None:
        self.origin = origin
        self.socket = _Socket()
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.is_reusable = False
        self._peer = f"{origin.host}:{origin.port}"
        if proxy:
            self._peer += f" through the proxy {proxy.hostname}"
        self._response: httpcore.Response | None = None
        self._chunks: AsyncIterator[bytes] | None = None
        try:
            self.http = httpcore.AsyncConnectionPool(
                ssl_context=tls,
                proxy=_httpcore_proxy(proxy, tls) if proxy else None,
                keepalive_expiry=KEEPALIVE_SECONDS,
                network_backend=self.socket,
            ).create_connection(
                httpcore.Origin(origin.scheme.encode(), origin.host.encode(), origin.port)
            )
        except ImportError:
            raise ModelError(
                "A SOCKS proxy needs the socksio package. Install httpx[socks].",
                kind=ErrorKind.UNAVAILABLE,
                retryable=False,
            ) from None

    @property
    def has_answered(self) -> bool:
        return self.socket.has_answered

    def has_expired(self) -> bool:
        return self.http.has_expired()

    async def send(self, request: HttpRequest) -> None:
        self.is_reusable = False
        scheme, host, port = request.origin
        theirs = httpcore.Request(
            b"POST",
            httpcore.URL(scheme=scheme, host=host, port=port, target=request.target),
            headers=list(request.headers.items()),
            content=_Body(request.body),
            extensions={"timeout": {"connect": request.connect_timeout}},
        )
        try:
            with _unlogged():
                self._response = response = await self.http.handle_async_request(theirs)
        except _FAULTS as error:
            raise self._translate(error) from None
        self._chunks = aiter(response.stream)  # type: ignore[arg-type]
        if not self.has_answered:
            # This response was buffered before we sent the request. Accepting it would give
            # one session another's reply.
            raise network_error(NetworkFault.BROKEN, self._peer, "it held an answer to no request")
        self.status = response.status
        self.headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in response.headers
        }

    async def read(self) -> bytes:
        if self._chunks is None:
            return b""
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
        except _FAULTS as error:
            raise self._translate(error) from None
        response, self._response, self._chunks = self._response, None, None
        assert response is not None
        await response.aclose()
        self.is_reusable = self.http.is_idle()
        return b""

    async def aclose(self) -> None:
        chunks, self._chunks = self._chunks, None
        try:
            await self.socket.aclose()
        finally:
            if chunks is not None:
                # Closing httpcore's outer generator would abandon the one inside it.
                # A read that fails on the closed socket unwinds both.
                with anyio.CancelScope(shield=True), suppress(*_FAULTS):
                    async for _ in chunks:
                        pass

    def _translate(self, error: Exception) -> ModelError:
        # The text of a protocol error quotes the peer, who may be echoing a key.
        reason = error if isinstance(error, httpcore.NetworkError) else "no whole HTTP answer came"
        if isinstance(error, httpcore.ProxyError):
            status = str(error)[:3] if str(error)[:3].isdigit() else "refused"
            failure = ModelError(
                f"No tunnel to {self._peer} ({status}). Check the proxy variables.",
                kind=ErrorKind.AUTH if status == "407" else ErrorKind.UNAVAILABLE,
                retryable=not status.startswith("4") or status in ("408", "429"),
            )
        else:
            failure = network_error(self._fault(error), self._peer, reason)
        # Empty the old error: it stays the new one's context, where a crash reporter can read it.
        error.args, error.__cause__, error.__context__ = (), None, None
        return failure

    def _fault(self, error: Exception) -> NetworkFault:
        if isinstance(error, httpcore.TimeoutException):
            return NetworkFault.SLOW
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            return NetworkFault.UNTRUSTED
        if isinstance(error, httpcore.ConnectError):
            return NetworkFault.UNREACHABLE
        return NetworkFault.BROKEN if self._chunks is None else NetworkFault.CUT


def _httpcore_proxy(proxy: SplitResult, tls: ssl.SSLContext | None) -> httpcore.Proxy:
    host = (proxy.hostname or "").encode("idna")
    port = proxy.port or PROXY_PORTS[proxy.scheme]
    login = (unquote_to_bytes(proxy.username or ""), unquote_to_bytes(proxy.password or ""))
    return httpcore.Proxy(
        httpcore.URL(scheme=proxy.scheme, host=host, port=port, target="/"),
        auth=login if any(login) else None,
        ssl_context=tls if proxy.scheme == "https" else None,
    )


class _Socket(httpcore.AsyncNetworkBackend, httpcore.AsyncNetworkStream):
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


def _reason(error: BaseException) -> str:
    """Return the message of the operating system's error, which anyio wraps in its own."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif error.__cause__ is not None:
            error = error.__cause__
        else:
            return str(error) or "the peer closed the connection"
