"""A database server's URL, with its password kept out of every message."""

from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from runtime.errors import InvalidInputError


class Address(NamedTuple):
    host: str | None
    port: int | None
    user: str | None
    password: str | None
    database: str
    options: dict[str, str]

    @classmethod
    def parse(cls, location: str) -> "Address":
        """`location` is what follows `scheme://`."""
        try:
            parts = urlsplit(f"//{location}")
            # An @ after the host means that a password held a character which ends the host.
            if "@" not in parts.path + parts.fragment and ("@" not in parts.query or parts.path):
                options = dict(parse_qsl(parts.query))
                host, user, password = (
                    each and unquote(each)
                    for each in (parts.hostname, parts.username, parts.password)
                )
                password = options.pop("password", password)
                return cls(host, parts.port, user, password, unquote(parts.path[1:]), options)
        except ValueError:
            pass  # Its text quotes the URL, so the error below must not be chained to it.
        raise InvalidInputError(
            "The storage URL is malformed. Write scheme://user:password@host:port/database, "
            "and percent-encode any /, ?, # or [ in the password."
        )

    def __repr__(self) -> str:
        return f"{self.host or 'localhost'}{f':{self.port}' if self.port else ''}/{self.database}"

    def redact(self, error: BaseException) -> str:
        """The first line of a driver's error. Later ones can quote users' data."""
        text = str(error).replace(self.password, "***") if self.password else str(error)
        return text.partition("\n")[0].rstrip(".") or type(error).__name__
