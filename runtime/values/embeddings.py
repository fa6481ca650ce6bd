"""The contract between the runtime and an embedding model, and vectors as they are stored."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from runtime.values.limits import RateLimit
from runtime.values.messages import NO_USAGE, Usage
from runtime.values.model import Connections, Endpoint


@runtime_checkable
class Embeddings(Protocol):
    """A model that turns texts into vectors, with which `Recall` finds messages by meaning."""

    @property
    def endpoint(self) -> Endpoint:
        """Vectors are comparable if its `base_url` and `model` are the same."""

    @property
    def rate_limit(self) -> RateLimit | None:
        """The caps of `endpoint`."""

    async def embed(self, texts: Sequence[str], connections: Connections) -> list[bytes]:
        """Make one attempt. A vector is little-endian float32. A failure is a `ModelError`."""


class Vectors(list[bytes]):
    """What `embed` may return to say how many tokens it used. Otherwise they are estimated."""

    usage: Usage = NO_USAGE


class VectorMark(NamedTuple):
    """How far a session has been embedded, and by which model."""

    model: int
    # Earlier turns have their vectors, and never change.
    next_turn: int = 1
    # Identifies the state in which the session had nothing left to embed. 0 means no such state.
    state: int = 0


class VectorChange(NamedTuple):
    mark: VectorMark
    # The new vectors, each under the digest of its text.
    vectors: Mapping[int, bytes]
    # Whether the session's earlier vectors are dropped first.
    afresh: bool = False


def digest(text: str) -> int:
    """Hash `text` to 63 bits, which every storage can hold as a number."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def model_id(embeddings: Embeddings) -> int:
    return digest(ascii((embeddings.endpoint.base_url, embeddings.endpoint.model)))
