"""A database server's URL, with its password kept out of every message."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from runtime.errors import InvalidInputError

REDIS_SCHEMES = ("redis", "rediss", "valkey", "valkeys")
# libpq's name for each way to use TLS, and what other drivers call it.
_TLS_MODES = {
    "disable": ("disabled", "false", "0"),
    "allow": (),
    "prefer": ("preferred",),
    "require": ("required", "true", "1"),
    "verify-ca": ("verify_ca",),
    "verify-full": ("verify_identity",),
}


def split_scheme(url: object) -> tuple[str, str]:
    """Return the scheme, which is empty if `url` is no URL, and what follows `scheme://`."""
    scheme, separator, location = url.partition("://") if isinstance(url, str) else ("", "", "")
    # A host's URL often names its own driver, as in postgresql+asyncpg://.
    return scheme.lower().partition("+")[0] if separator else "", location


class Server(NamedTuple):
    host: str | None
    port: int | None

    def __str__(self) -> str:
        return f"{self.host or 'localhost'}{f':{self.port}' if self.port else ''}"


class Address(NamedTuple):
    # One or more, in the order in which to try them.
    servers: tuple[Server, ...]
    user: str | None
    password: str | None
    database: str
    options: dict[str, str]

    @classmethod
    def parse(cls, location: str) -> "Address":
        """`location` is what follows `scheme://`."""
        try:
            # The hosts are read apart from the rest, since urlsplit expects only one.
            authority = re.split("[/?#]", location)[0]
            login, at, hosts = authority.rpartition("@")
            parts = urlsplit(f"//{login}{at}host{location[len(authority) :]}")
            # An @ after the host means that a password held a character which ends the host.
            if "@" not in parts.path + parts.fragment and ("@" not in parts.query or parts.path):
                options = dict(parse_qsl(parts.query))
                user, password = (
                    each and unquote(each) for each in (parts.username, parts.password)
                )
                password = options.pop("password", password)
                return cls(_servers(hosts), user, password, unquote(parts.path[1:]), options)
        except ValueError:
            pass  # Its text quotes the URL, so the error below must not be chained to it.
        raise InvalidInputError(
            "The storage URL is malformed. Write scheme://user:password@host:port/database, "
            "and percent-encode any /, ?, # or [ in the password."
        )

    def __repr__(self) -> str:
        return f"{','.join(map(str, self.servers))}/{self.database}"

    def redact(self, error: BaseException) -> str:
        """The first line of a driver's error. Later ones can quote users' data."""
        text = str(error).replace(self.password, "***") if self.password else str(error)
        return text.partition("\n")[0].rstrip(".") or type(error).__name__


def _servers(hosts: str) -> tuple[Server, ...]:
    split = [urlsplit(f"//{each}") for each in hosts.split(",")]
    return tuple(Server(each.hostname and unquote(each.hostname), each.port) for each in split)


def take_tls_mode(options: dict[str, str]) -> str | None:
    """Remove the option that asks for TLS, however it is spelled. Return libpq's word for it."""
    given = [options.pop(name) for name in ("sslmode", "ssl-mode", "ssl") if name in options]
    if not given:
        return None
    if len(given) > 1 and given[-1] == "true" and given[0].lower().startswith("verify"):
        given.pop()  # As in JDBC, ssl=true turns TLS on and the mode says how strict it is.
    for mode, aliases in _TLS_MODES.items():
        if all(each.lower() in (mode, *aliases) for each in given):
            return mode
    raise InvalidInputError(f"Give the URL one ssl option, out of {', '.join(_TLS_MODES)}.")
