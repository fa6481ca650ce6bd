"""Lend HTTP connections, one to each borrower.

A shared httpx client rescans all its connections for every request, which is slow with thousands
of them. Here a borrower gets a connection to itself, and taking or returning one costs O(1).
"""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self
from urllib.parse import SplitResult

import anyio
import anyio.to_thread

from runtime.errors import ClosedError, ErrorKind, ModelError
from runtime.transport.base import Connection, HttpRequest, Origin, build_request
from runtime.transport.plain import PlainConnection
from runtime.transport.proxies import Proxies
from runtime.values.model import Response


class HttpConnections:
    """Makes connections on demand, and keeps the `max_idle` most recently used for later."""

    def __init__(self, max_idle: int = 256) -> None:
        self._max_idle = max_idle
        self._open = 0
        self._closed = False
        # Ordered sets of the same connections, the longest idle first.
        self._idle: dict[Connection, None] = {}
        self._idle_by_origin: dict[Origin, dict[Connection, None]] = {}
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
        await _close_all([self._take(connection) for connection in list(self._idle)])

    @asynccontextmanager
    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, *, connect_timeout: float
    ) -> AsyncIterator[Response]:
        """Send a request to an ASCII URL. Leaving before the body has ended closes the socket."""
        if self._closed:
            raise ClosedError("These connections are closed. Open a new runtime.")
        request = build_request(url, headers, body, connect_timeout)
        origin = request.origin
        self._open += 1
        connection = None
        try:
            if idle := self._idle_by_origin.get(origin):
                connection = self._take(next(reversed(idle)))
                if not await _reuse(connection, request):
                    await connection.aclose()
                    connection = None
            if connection is None:
                connection = self._make(origin, *await self._proxy_and_tls(origin))
                await connection.send(request)
            yield connection
        finally:
            self._open -= 1
            if connection is not None and (surplus := self._give_back(connection)):
                await _close_all(surplus)

    async def _proxy_and_tls(
        self, origin: Origin
    ) -> tuple[SplitResult | None, ssl.SSLContext | None]:
        self._proxies = self._proxies or Proxies()
        proxy = self._proxies.choose(*origin)
        if self._tls is None and "https" in (origin.scheme, proxy and proxy.scheme):
            async with self._tls_lock:
                self._tls = self._tls or await anyio.to_thread.run_sync(_load_authorities)
        return proxy, self._tls

    def _make(
        self, origin: Origin, proxy: SplitResult | None, tls: ssl.SSLContext | None
    ) -> Connection:
        return PlainConnection(origin, proxy, tls)

    def _take(self, connection: Connection) -> Connection:
        siblings = self._idle_by_origin[connection.origin]
        del self._idle[connection], siblings[connection]
        if not siblings:
            del self._idle_by_origin[connection.origin]
        connection.is_reusable = False
        return connection

    def _give_back(self, connection: Connection) -> list[Connection]:
        """Keep `connection` if it can be reused. Return the connections that must be closed."""
        surplus = []
        if self._closed or not connection.is_reusable:
            surplus.append(connection)
        else:
            self._idle[connection] = None
            self._idle_by_origin.setdefault(connection.origin, {})[connection] = None
        # Borrowers take the newest connection, so nobody else would notice that the oldest
        # have expired.
        while self._idle:
            oldest = next(iter(self._idle))
            if len(self._idle) <= self._max_idle and not oldest.has_expired():
                break
            surplus.append(self._take(oldest))
        return surplus


async def _close_all(connections: list[Connection]) -> None:
    """Close each, even if closing another is cancelled."""
    async with AsyncExitStack() as closing:
        for connection in connections:
            closing.push_async_callback(connection.aclose)


async def _reuse(connection: Connection, request: HttpRequest) -> bool:
    """Send on an idle connection. Return False if the server had given it up."""
    if connection.has_expired():
        return False
    try:
        await connection.send(request)
    except ModelError:
        if connection.has_answered:
            raise
        return False
    return True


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
