"""Lend HTTP connections, one to each borrower.

A shared pool rescans all its connections for every request, so here a borrower gets a bare
connection of httpcore, the transport under httpx. It has no cookies and follows no redirect.
"""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple, Self
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import anyio
import anyio.to_thread
import httpcore

from runtime.models.proxies import PROXY_PORTS, Proxies
from runtime.models.sockets import Socket
from runtime.models.tracing import untraced
from runtime.values.errors import ClosedError, ErrorKind, ModelError
from runtime.values.model import Response

# Gateways forget a silent connection without a word, and a request on it would hang.
_KEEPALIVE_SECONDS = 30.0
_FAULTS = (
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    httpcore.TimeoutException,
)


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int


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


class _Connection:
    """One connection, which is also the response that it is now receiving."""

    def __init__(
        self, origin: _Origin, proxy: SplitResult | None, tls: ssl.SSLContext | None
    ) -> None:
        self.origin = origin
        self.socket = Socket()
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
                keepalive_expiry=_KEEPALIVE_SECONDS,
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

    async def send(self, request: httpcore.Request) -> None:
        self.is_reusable = False
        try:
            with untraced():
                self._response = response = await self.http.handle_async_request(request)
        except _FAULTS as error:
            raise self._translate(error) from None
        self.status = response.status
        self.headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in response.headers
        }
        self._chunks = aiter(response.stream)  # type: ignore[arg-type]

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
        kind, retryable = ErrorKind.UNAVAILABLE, True
        # The text of a protocol error quotes the peer, who may be echoing a key.
        reason = error if isinstance(error, httpcore.NetworkError) else "no whole HTTP answer came"
        if isinstance(error, httpcore.TimeoutException):
            kind = ErrorKind.TIMEOUT
            text = f"Connecting to {self._peer} took too long. Check base_url and connect_timeout."
        elif isinstance(error, httpcore.ProxyError):
            status = str(error)[:3] if str(error)[:3].isdigit() else "refused"
            retryable = not status.startswith("4") or status in ("408", "429")
            kind = ErrorKind.AUTH if status == "407" else kind
            text = f"No tunnel to {self._peer} ({status}). Check the proxy variables."
        elif isinstance(error.__cause__, ssl.SSLCertVerificationError):
            retryable = False
            text = (
                f"The certificate of {self._peer} is not trusted: {reason}. "
                "SSL_CERT_FILE can name a private authority."
            )
        elif isinstance(error, httpcore.ConnectError):
            text = f"Cannot connect to {self._peer}: {reason}. Check base_url and the server."
        else:
            kind = kind if self._chunks is None else ErrorKind.INCOMPLETE
            text = f"The connection to {self._peer} broke: {reason}."
        # It stays the context of the new error, where a crash reporter could read it.
        error.args, error.__cause__, error.__context__ = (), None, None
        return ModelError(text, kind=kind, retryable=retryable)


class HttpConnections:
    """Makes connections on demand, and keeps the `max_idle` most recently used for later."""

    def __init__(self, max_idle: int = 256) -> None:
        self._max_idle = max_idle
        self._open = 0
        self._closed = False
        # Ordered sets of the same connections, the longest idle first.
        self._idle: dict[_Connection, None] = {}
        self._idle_by_origin: dict[_Origin, dict[_Connection, None]] = {}
        self._proxies: Proxies | None = None
        self._tls: ssl.SSLContext | None = None
        self._tls_lock = anyio.Lock()

    @property
    def open(self) -> int:
        """How many connections are borrowed."""
        return self._open

    @property
    def idle(self) -> int:
        """How many connections are kept for later."""
        return len(self._idle)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the idle connections now, and each borrowed one when it comes back."""
        self._closed = True
        async with AsyncExitStack() as closing:
            for connection in list(self._idle):
                closing.push_async_callback(self._take(connection).aclose)

    @asynccontextmanager
    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, *, connect_timeout: float
    ) -> AsyncIterator[Response]:
        """Send a request to an ASCII URL. Leaving before the body has ended closes the socket."""
        if self._closed:
            raise ClosedError("These connections are closed. Open a new runtime.")
        origin, request = _build_request(url, headers, body, connect_timeout)
        self._open += 1
        connection = None
        try:
            if idle := self._idle_by_origin.get(origin):
                connection = self._take(next(reversed(idle)))
                if not await _reuse(connection, request):
                    await connection.aclose()
                    connection = None
            if connection is None:
                connection = await self._make(origin)
                await connection.send(request)
            yield connection
        finally:
            self._open -= 1
            if connection is not None and (surplus := self._give_back(connection)):
                await surplus.aclose()

    async def _make(self, origin: _Origin) -> _Connection:
        self._proxies = self._proxies or Proxies()
        proxy = self._proxies.choose(*origin)
        if self._tls is None and "https" in (origin.scheme, proxy and proxy.scheme):
            async with self._tls_lock:
                self._tls = self._tls or await anyio.to_thread.run_sync(_load_authorities)
        return _Connection(origin, proxy, self._tls)

    def _take(self, connection: _Connection) -> _Connection:
        siblings = self._idle_by_origin[connection.origin]
        del self._idle[connection], siblings[connection]
        if not siblings:
            del self._idle_by_origin[connection.origin]
        connection.is_reusable = False
        return connection

    def _give_back(self, connection: _Connection) -> _Connection | None:
        """Return the connection that must now be closed, if any."""
        if self._closed or not connection.is_reusable:
            return connection
        self._idle[connection] = None
        self._idle_by_origin.setdefault(connection.origin, {})[connection] = None
        return self._take(next(iter(self._idle))) if len(self._idle) > self._max_idle else None


async def _reuse(connection: _Connection, request: httpcore.Request) -> bool:
    """Send on an idle connection. Return False if the server had given it up."""
    if connection.http.has_expired():
        return False
    try:
        await connection.send(request)
    except ModelError:
        if connection.socket.has_answered:
            raise
        return False
    return True


def _build_request(
    url: str, headers: Mapping[str, str], body: bytes, connect_timeout: float
) -> tuple[_Origin, httpcore.Request]:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    origin = _Origin(parts.scheme, parts.hostname or "", port)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return origin, httpcore.Request(
        b"POST",
        httpcore.URL(scheme=origin.scheme, host=origin.host, port=port, target=target),
        headers={
            "host": parts.netloc.rpartition("@")[2],
            "accept-encoding": "identity",
            **{name.lower(): value for name, value in headers.items()},
            "content-length": str(len(body)),
        },
        content=_Body(body),
        extensions={"timeout": {"connect": connect_timeout}},
    )


def _httpcore_proxy(proxy: SplitResult, tls: ssl.SSLContext | None) -> httpcore.Proxy:
    host = (proxy.hostname or "").encode("idna")
    port = proxy.port or PROXY_PORTS[proxy.scheme]
    login = (unquote_to_bytes(proxy.username or ""), unquote_to_bytes(proxy.password or ""))
    return httpcore.Proxy(
        httpcore.URL(scheme=proxy.scheme, host=host, port=port, target="/"),
        auth=login if any(login) else None,
        ssl_context=tls if proxy.scheme == "https" else None,
    )


def _load_authorities() -> ssl.SSLContext:
    import httpx  # Slow to import, and plain HTTP never needs it.

    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise ModelError(
            f"Cannot load the certificate authorities: {error}. Check SSL_CERT_FILE.",
            kind=ErrorKind.UNAVAILABLE,
            retryable=False,
        ) from None
