"""What both HTTP clients share: a request, the interface of a connection, and its errors."""

import select
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from runtime.errors import ErrorKind, ModelError
from runtime.values.model import Response

# Gateways drop an idle connection without telling us, and a request on it would hang. So we
# do not reuse one that has been idle for longer than this.
KEEPALIVE_SECONDS = 30.0


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class HttpRequest(NamedTuple):
    origin: Origin
    target: str
    headers: dict[str, str]
    body: bytes
    connect_timeout: float


class Connection(Response, Protocol):
    """A connection, which is also the response that it is now receiving."""

    origin: Origin
    is_reusable: bool

    @property
    def has_answered(self) -> bool:
        """Whether a byte has come since the last request."""

    def has_expired(self) -> bool: ...

    async def send(self, request: HttpRequest) -> None: ...

    async def aclose(self) -> None: ...


class NetworkFault(Enum):
    """What can go wrong with a connection, so that both clients report it in the same words."""

    SLOW = ErrorKind.TIMEOUT, "Connecting to {0} took too long. Check base_url and connect_timeout."
    UNTRUSTED = (
        ErrorKind.UNAVAILABLE,
        "The certificate of {0} is not trusted: {1}. SSL_CERT_FILE can name a private authority.",
    )
    UNREACHABLE = (
        ErrorKind.UNAVAILABLE,
        "Cannot connect to {0}: {1}. Check base_url and the server.",
    )
    BROKEN = ErrorKind.UNAVAILABLE, "The connection to {0} broke: {1}."
    CUT = ErrorKind.INCOMPLETE, "The connection to {0} broke: {1}."


def network_error(fault: NetworkFault, peer: str, reason: object = "") -> ModelError:
    kind, text = fault.value
    return ModelError(
        text.format(peer, reason), kind=kind, retryable=fault is not NetworkFault.UNTRUSTED
    )


def build_request(
    url: str, headers: Mapping[str, str], body: bytes, connect_timeout: float
) -> HttpRequest:
    origin, host, target = _split(url)
    sent = {
        "host": host,
        "accept-encoding": "identity",
        **{name.lower(): value for name, value in headers.items()},
        "content-length": str(len(body)),
    }
    return HttpRequest(origin, target, sent, body, connect_timeout)


@lru_cache(maxsize=128)
def _split(url: str) -> tuple[Origin, str, str]:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return Origin(parts.scheme, parts.hostname or "", port), parts.netloc.rpartition("@")[2], target


def is_readable(descriptor: int) -> bool:
    """Whether a socket has bytes waiting, or is closed."""
    if descriptor < 0:
        return True
    if not hasattr(select, "poll"):  # Windows. Elsewhere select() fails past descriptor 1023.
        return bool(select.select([descriptor], [], [], 0)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
