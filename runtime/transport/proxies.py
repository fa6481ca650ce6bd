"""Choose a proxy by the usual environment variables."""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from runtime.errors import ErrorKind, ModelError

PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


class Proxies:
    """HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, as they were when this was made."""

    def __init__(self) -> None:
        self._settings = urllib.request.getproxies()

    def choose(self, scheme: str, host: str, port: int) -> SplitResult | None:
        name = scheme if scheme in self._settings else "all"
        value = self._settings.get(name)
        if not value or any(
            _exempts(entry.strip().lower(), host, port)
            for entry in self._settings.get("no", "").split(",")
        ):
            return None
        with suppress(ValueError):
            proxy = urlsplit(value if "://" in value else f"http://{value}")
            # With a slash in the password, a part of it would pass for the host or the port.
            is_whole = "@" not in proxy.path + proxy.query + proxy.fragment
            if is_whole and proxy.scheme in PROXY_PORTS and proxy.hostname and proxy.port != 0:
                proxy.hostname.encode("idna")
                return proxy
        raise ModelError(
            f"{name.upper()}_PROXY is not a proxy URL. "
            "Write it as http://user:password@host:port, with the password percent-encoded.",
            kind=ErrorKind.UNAVAILABLE,
            retryable=False,
        )


def _exempts(entry: str, host: str, port: int) -> bool:
    if entry == "*":
        return True
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    name = entry.removesuffix(f":{port}").lstrip("*.").strip("[]")
    return bool(name) and (host == name or host.endswith(f".{name}"))
