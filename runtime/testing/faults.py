"""Parts of a script that only make sense on a wire."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class HttpError:
    """Answer with this status. Once a stream has begun, send `body` as an event instead.

    A str or bytes `body` goes as it is, and anything else as JSON.
    """

    status: int
    body: str | bytes | Mapping[str, Any] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Cut:
    """Close the connection at once."""


@dataclass(frozen=True, slots=True)
class EndEarly:
    """End the HTTP body properly, with no finish reason and no `[DONE]`."""


@dataclass(frozen=True, slots=True)
class Stall:
    """Begin the stream and go no further, but for a comment every `keep_alive` seconds."""

    keep_alive: float | None = None


@dataclass(frozen=True, slots=True)
class PlainJson:
    """Answer this step with one JSON body, though a stream was asked for."""


Fault = HttpError | Cut | EndEarly | Stall | PlainJson
