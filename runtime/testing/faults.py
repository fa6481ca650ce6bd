"""The parts of a script that make HTTP go wrong. Only a `ScriptedServer` can play them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class HttpError:
    """A part of a `ScriptedServer` script that ends the response with an error.

    If the stream has already begun, `body` is sent as its last event, with no status or headers.

    Attributes:
        status: The HTTP status.
        body: A str or bytes is sent as it is, and a mapping as JSON. With None, the body is a JSON
            error that names the status.
        headers: Headers to add to the response, such as `Retry-After`.
    """

    status: int
    body: str | bytes | Mapping[str, Any] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Cut:
    """A part of a `ScriptedServer` script that closes the connection, as a crash would."""


@dataclass(frozen=True, slots=True)
class EndEarly:
    """A part of a `ScriptedServer` script that ends the stream before the reply is finished.

    The HTTP body ends properly, but it has no finish reason and no `[DONE]`.
    """


@dataclass(frozen=True, slots=True)
class Stall:
    """A part of a `ScriptedServer` script that holds the stream open until the client hangs up.

    Attributes:
        keep_alive: The seconds between keep-alive comments. With None, nothing more is sent.
    """

    keep_alive: float | None = None


@dataclass(frozen=True, slots=True)
class PlainJson:
    """A part of a `ScriptedServer` script that sends its whole step as one JSON body.

    It imitates a server that ignores the request for a stream.
    """


WireFault = HttpError | Cut | EndEarly | Stall | PlainJson
