"""The server's side of HTTP and of event streams, as bytes. This module does no I/O."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from runtime.errors import ErrorKind, ModelError
from runtime.testing.faults import HttpError
from runtime.testing.script import ReplyPart
from runtime.values.model import Completion, Prompt

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
STREAM_END = b"0\r\n\r\n"

_ERRORS = {
    ErrorKind.RATE_LIMIT: (429, "rate_limit_exceeded"),
    ErrorKind.QUOTA: (429, "insufficient_quota"),
    ErrorKind.AUTH: (401, "invalid_api_key"),
    ErrorKind.CONTEXT_LENGTH: (400, "context_length_exceeded"),
    ErrorKind.CONTENT_FILTER: (400, "content_filter"),
    ErrorKind.BAD_REQUEST: (400, "invalid_request_error"),
    ErrorKind.UNAVAILABLE: (503, "server_error"),
    ErrorKind.TIMEOUT: (408, "timeout"),
    ErrorKind.INCOMPLETE: (502, "server_error"),
}


class RefusedError(ValueError):
    """A reason to refuse a request, for which the provider has a code of its own."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class ProviderFormat(Protocol):
    """Reads one request and encodes its response, in the format of one provider."""

    def has_api_key(self, headers: Mapping[str, str], key: str) -> bool:
        """Return whether the request carries `key`."""

    def read_prompt(self, strict: bool) -> Prompt:
        """Return the request's prompt, or raise ValueError with the reason to refuse it.

        A malformed body can also raise AttributeError, LookupError or TypeError.
        """

    def encode_part(self, part: ReplyPart) -> bytes:
        """Return the events that stream `part`."""

    def encode_stream_end(self, completion: Completion) -> bytes:
        """Return the events that finish the reply, and the end of the HTTP body."""

    def encode_json_response(self, completion: Completion) -> bytes:
        """Return a whole HTTP response that has the reply as one JSON body."""

    def translate_error(self, error: HttpError) -> HttpError:
        """Put one of the server's own errors in this provider's form."""

    def encode_error_event(self, body: bytes) -> bytes:
        """Return the event that reports an error after the stream has begun."""


def refusal(status: int, message: str, code: str = "invalid_request_error") -> HttpError:
    return HttpError(status, {"error": {"message": message, "type": code, "code": code}})


def as_http_error(error: Exception) -> HttpError:
    if not isinstance(error, ModelError):
        return refusal(500, f"The script raised {error!r}.", "server_error")
    status, code = _ERRORS[error.kind]
    headers = {} if error.retry_after is None else {"retry-after": f"{error.retry_after:g}"}
    return HttpError(error.status or status, refusal(status, str(error), code).body, headers)


def error_body(error: HttpError) -> bytes:
    if error.body is None:
        return to_json({"error": {"message": f"Scripted HTTP {error.status}."}})
    if isinstance(error.body, str):
        return error.body.encode()
    return error.body if isinstance(error.body, bytes) else to_json(dict(error.body))


def response(status: int, body: bytes, headers: Mapping[str, str]) -> bytes:
    fields = {
        "content-type": "application/json",
        **{name.lower(): value for name, value in headers.items()},
        "content-length": len(body),
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode() + body


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(data: bytes, name: str = "") -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return chunk(head + b"".join(b"data: %b\n" % line for line in data.splitlines()) + b"\n")


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
