"""One HTTP connection: a bare one of httpcore, the transport under httpx.

It has no cookies and follows no redirect.
"""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Protocol, Self
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import anyio
import httpcore

from runtime.errors import ErrorKind, ModelError
from runtime.models.network_errors import Fault, network_error
from runtime.models.proxies import PROXY_PORTS
from runtime.models.sockets import Socket
from runtime.models.tracing import untraced
from runtime.values.model import Response

# Gateways forget a silent connection without a word, and a request on it would hang.
KEEPALIVE_SECONDS = 30.0
_FAULTS = (
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    httpcore.TimeoutException,
)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class Request(NamedTuple):
    origin: Origin
    target: str
    headers: dict[str, str]
    body: bytes
    connect_timeout: float


class Borrowed(Response, Protocol):
    """A connection, which is also the response that it is now receiving."""

    origin: Origin
    is_reusable: bool

    @property
    def has_answered(self) -> bool:
        """Whether a byte has come since the last request."""

    def has_expired(self) -> bool: ...

    async def send(self, request: Request) -> None: ...

    async def aclose(self) -> None: ...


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


class Connection:
    def __init__(
        self, origin: Origin, proxy: SplitResult | None, tls: ssl.SSLContext | None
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

    async def send(self, request: Request) -> None:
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
            with untraced():
                self._response = response = await self.http.handle_async_request(theirs)
        except _FAULTS as error:
            raise self._translate(error) from None
        self._chunks = aiter(response.stream)  # type: ignore[arg-type]
        if not self.has_answered:
            # It came before the request did, and would give one session another's reply.
            raise network_error(Fault.BROKEN, self._peer, "it held an answer to no request")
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
        # It stays the context of the new error, where a crash reporter could read it.
        error.args, error.__cause__, error.__context__ = (), None, None
        return failure

    def _fault(self, error: Exception) -> Fault:
        if isinstance(error, httpcore.TimeoutException):
            return Fault.SLOW
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            return Fault.UNTRUSTED
        if isinstance(error, httpcore.ConnectError):
            return Fault.UNREACHABLE
        return Fault.BROKEN if self._chunks is None else Fault.CUT


def build_request(
    url: str, headers: Mapping[str, str], body: bytes, connect_timeout: float
) -> Request:
    origin, host, target = _split(url)
    sent = {
        "host": host,
        "accept-encoding": "identity",
        **{name.lower(): value for name, value in headers.items()},
        "content-length": str(len(body)),
    }
    return Request(origin, target, sent, body, connect_timeout)


@lru_cache(maxsize=128)
def _split(url: str) -> tuple[Origin, str, str]:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return Origin(parts.scheme, parts.hostname or "", port), parts.netloc.rpartition("@")[2], target


def _httpcore_proxy(proxy: SplitResult, tls: ssl.SSLContext | None) -> httpcore.Proxy:
    host = (proxy.hostname or "").encode("idna")
    port = proxy.port or PROXY_PORTS[proxy.scheme]
    login = (unquote_to_bytes(proxy.username or ""), unquote_to_bytes(proxy.password or ""))
    return httpcore.Proxy(
        httpcore.URL(scheme=proxy.scheme, host=host, port=port, target="/"),
        auth=login if any(login) else None,
        ssl_context=tls if proxy.scheme == "https" else None,
    )
