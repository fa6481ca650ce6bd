"""The URL and headers of a model's requests. They hold all its secrets, which errors must hide."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from runtime.errors import InvalidInputError
from runtime.models.keys import ApiKey, account_name
from runtime.validation import mend_surrogates

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_HOST = re.compile(r"[\w.:%-]+", re.ASCII)
_URL_SAFE = "/%:@!$&'()*+,;=?[]"
_OWN_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream, application/json",
    "user-agent": "session-runtime",
}
_MAX_QUOTE = 600
_SHORT_SECRET = 8


@dataclass(frozen=True, slots=True)
class Route:
    """Where a model's requests go.

    `base_url` has no user, password or query, so it is safe to show. `credential` is a hash of the
    keys, by which models that share an account also share a rate limit. `renewed_key` is a key
    whose function must be called for each request.
    """

    base_url: str
    host: str
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False, hash=False)
    credential: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    renewed_key: ApiKey | None = field(default=None, repr=False)

    @classmethod
    def build(
        cls, base_url: str, path: str, headers: Mapping[str, str], key: ApiKey | None = None
    ) -> Self:
        """`base_url` may already end with `path`. Its login, or `headers`, can replace `key`."""
        try:
            parts = urlsplit(base_url.strip())
            host = parts.hostname or ""
            host = host if host.isascii() else host.encode("idna").decode()
            port = "" if parts.port is None else f":{parts.port}"
            prefix = quote(parts.path.rstrip("/").removesuffix(path), _URL_SAFE)
            query = quote(parts.query, _URL_SAFE)
            login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
            is_url = parts.scheme in ("http", "https") and _HOST.fullmatch(host) and port != ":0"
        except ValueError:
            is_url = False
        if not is_url:
            raise InvalidInputError("base_url must be a URL such as https://api.openai.com/v1.")
        base = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port}{prefix}"

        headers = {**(key.fixed_headers() if key else {}), **headers}
        secrets = [*headers.values(), parts.username or "", parts.password or ""]
        secrets += [pair.split("=", 1)[-1] for pair in query.split("&")]
        headers = dict(_check_header(name, value) for name, value in headers.items())
        if login != b":":
            headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
            secrets.append(headers["authorization"])
        identity = repr((query, sorted(item for item in headers.items() if _is_key(item[0]))))
        renewed_key = key if key and callable(key.source) and key.header not in headers else None
        if renewed_key:
            identity += account_name(renewed_key.source)
        return cls(
            base_url=base,
            host=host,
            url=base + path + (f"?{query}" if query else ""),
            headers=_OWN_HEADERS | headers,
            credential=hashlib.sha256(identity.encode()).hexdigest()[:32],
            secrets=tuple(filter(None, secrets)),
            renewed_key=renewed_key,
        )

    def with_secret_header(self, name: str, value: str) -> Self:
        return replace(self, headers={**self.headers, name: value}, secrets=(*self.secrets, value))

    def quote(self, text: str) -> str:
        """Make a server's words fit for an error: short, printable, and with no secret."""
        forms: set[str] = set()
        for secret in self.secrets:
            # A server may echo the key without its "Bearer", and escaped in its own way.
            for bare in {
                secret.strip(),
                *secret.split()[-1:],
                unquote(secret),
                unquote_plus(secret),
            }:
                escaped = json.dumps(bare)[1:-1]
                forms |= {bare, escaped, escaped.replace("/", "\\/"), html.escape(bare)}
                forms |= {quote(bare, errors="replace"), quote(bare, "", errors="replace")}
        # A short key such as "x" is hidden only where it is a whole word. Hiding every "x"
        # would make the text unreadable.
        patterns = [
            re.escape(form) if len(form) >= _SHORT_SECRET else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(filter(str.strip, forms), key=len, reverse=True)
        ]
        if patterns:
            text = re.sub("|".join(patterns), "***", text, flags=re.ASCII)
        text = text.strip()
        text = mend_surrogates(text[:_MAX_QUOTE]) + ("…" if len(text) > _MAX_QUOTE else "")
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _check_header(name: str, value: str) -> tuple[str, str]:
    if not _HEADER_NAME.fullmatch(name):
        raise InvalidInputError("A name in extra_headers has a character that HTTP forbids.")
    name, value = name.lower(), value.strip()
    if name in ("content-length", "transfer-encoding", "accept-encoding"):
        raise InvalidInputError(f"extra_headers cannot set {name}. Leave it out.")
    if not _HEADER_VALUE.fullmatch(value):
        raise InvalidInputError(
            f"The {name} header has a line break or a character outside ASCII. "
            "Check api_key and extra_headers."
        )
    return name, value


def _is_key(header: str) -> bool:
    """Whether a header names the account. Others, such as a trace id, must not split its limit."""
    return header.endswith(("authorization", "key", "token"))
