"""The extra `fast`: connections through aiohttp, whose HTTP parser is in C. It needs asyncio."""

import io
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from runtime.models.connection import KEEPALIVE_SECONDS, Origin
from runtime.models.connections import HttpConnections
from runtime.models.network_errors import Fault, network_error
from runtime.values.errors import ClosedError, ModelError
from runtime.values.model import Response

_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, UnicodeError)
_HUNG_UP = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError)
# Past this aiohttp wants a body as a file, and warns otherwise.
_LARGE = 1 << 20
_reused: ContextVar[bool] = ContextVar("reused", default=False)


class _Connector(aiohttp.TCPConnector):
    """Says whether the connection that it gave had been used before."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
        self._seen: WeakSet[Any] = WeakSet()

    async def connect(self, *args: Any, **options: Any) -> Connection:
        _reused.set(False)
        connection = await super().connect(*args, **options)
        _reused.set(connection.protocol in self._seen)
        self._seen.add(connection.protocol)
        return connection


class _Response:
    __slots__ = ("_content", "_peer", "headers", "status")

    def __init__(self, response: aiohttp.ClientResponse, peer: str) -> None:
        self.status = response.status
        self.headers = {name.lower(): value for name, value in response.headers.items()}
        self._content = response.content
        self._peer = peer

    async def read(self) -> bytes:
        try:
            return await self._content.readany()
        except _FAULTS:
            pass  # Its text may quote the peer, so it must not become the context.
        # aiohttp raises at once, though it may still hold what came before the break.
        if rest := self._content._read_nowait(-1):
            return rest
        raise network_error(Fault.CUT, self._peer, "no whole HTTP answer came")


@lru_cache(maxsize=256)
def _timeout(connect: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=connect)


class FastConnections(HttpConnections):
    """A request through a proxy goes the plain way, so that proxies act the same on both."""

    _session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            if self._session is not None:
                await self._session.close()

    @asynccontextmanager
    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, *, connect_timeout: float
    ) -> AsyncIterator[Response]:
        target = URL(url, encoded=True)
        origin = Origin(target.scheme, target.raw_host or "", target.port or 0)
        proxy, tls = await self._way_to(origin)
        if proxy is not None:
            async with super().post(url, headers, body, connect_timeout=connect_timeout) as plain:
                yield plain
            return
        if self._closed:
            raise ClosedError("These connections are closed. Open a new runtime.")
        peer = f"{origin.host}:{origin.port}"
        self._open += 1
        try:
            response = await self._send(target, headers, body, connect_timeout, tls, peer)
            try:
                yield _Response(response, peer)
            finally:
                # A body that was read to its end has already given its connection back.
                response.close()
        finally:
            self._open -= 1

    async def _send(
        self,
        url: URL,
        headers: Mapping[str, str],
        body: bytes,
        connect_timeout: float,
        tls: ssl.SSLContext | None,
        peer: str,
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=_Connector(),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"accept-encoding": "identity"},
                auto_decompress=False,
            )
        for may_repeat in (True, False):
            try:
                return await self._session.post(
                    url,
                    data=io.BytesIO(body) if len(body) > _LARGE else body,
                    headers=headers,
                    allow_redirects=False,
                    timeout=_timeout(connect_timeout),
                    ssl=tls or True,
                )
            except _FAULTS as error:
                failure = _translate(error, peer)
                # The server had given up a kept connection, so it never saw the request.
                if not (may_repeat and _reused.get() and isinstance(error, _HUNG_UP)):
                    break
        raise failure


def _translate(error: Exception, peer: str) -> ModelError:
    if isinstance(error, TimeoutError):
        return network_error(Fault.SLOW, peer)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return network_error(Fault.UNTRUSTED, peer, error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return network_error(Fault.UNREACHABLE, peer, error.os_error)
    return network_error(Fault.BROKEN, peer, "no whole HTTP answer came")
