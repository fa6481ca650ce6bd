"""An embedding model on any server that speaks OpenAI's Embeddings."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from runtime.errors import ErrorKind, InvalidInputError, ModelError
from runtime.models.exchange import Exchange, ReportedError, Timeouts
from runtime.models.keys import KeyFunction
from runtime.models.openai.base import openai_route
from runtime.models.reply import token_count
from runtime.models.route import Route
from runtime.models.wire import dump
from runtime.validation import describe
from runtime.values.embeddings import Vectors
from runtime.values.limits import RateLimit
from runtime.values.messages import Usage
from runtime.values.model import Connections, Endpoint

_MAX_DIMENSIONS = 8192
_CONNECT_TIMEOUT = 10.0


class _EmbeddingsOptions(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, from_attributes=True)

    model: str = Field(pattern=r"\S")
    base_url: str | None
    api_key: str | KeyFunction | None
    extra_headers: Mapping[str, str] | None
    timeout: PositiveFloat
    rate_limit: RateLimit | None


class _Item(BaseModel):
    index: int = 0
    # The bounds keep out NaN, and whatever would overflow a float32 when squared.
    embedding: list[Annotated[float, Field(gt=-1e15, lt=1e15)]] = Field(
        min_length=1, max_length=_MAX_DIMENSIONS
    )


class _EmbeddingsBody(BaseModel):
    data: list[_Item]


class _EmbeddingsReader:
    is_whole = is_over = False

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self.tokens = 0

    def event(self, name: str, data: str) -> bool:
        return False

    def document(self, body: Any) -> None:
        if not isinstance(body, dict) or not body.get("data"):
            raise ReportedError(body)
        try:
            self.items = sorted(
                _EmbeddingsBody.model_validate(body).data, key=lambda item: item.index
            )
        except ValidationError:
            return
        usage = body.get("usage")
        self.tokens = token_count(usage, "prompt_tokens") or token_count(usage, "total_tokens")
        self.is_whole = True


@dataclass(frozen=True, repr=False)
class OpenAIEmbeddings:
    """An embedding model for `Recall`, on any server that speaks OpenAI's Embeddings.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY. The key can be a
    function that returns it. `timeout` is the seconds that one request may take.
    """

    model: str
    _: KW_ONLY
    base_url: str | None = None
    api_key: str | KeyFunction | None = None
    extra_headers: Mapping[str, str] | None = field(default=None, compare=False)
    timeout: float = 60.0
    rate_limit: RateLimit | None = None

    endpoint: Endpoint = field(init=False)
    _route: Route = field(init=False)

    def __post_init__(self) -> None:
        self._check()
        route = openai_route(self.base_url, "/embeddings", self.api_key, self.extra_headers)
        endpoint = Endpoint(route.base_url, self.model, route.credential)
        vars(self).update(endpoint=endpoint, _route=route)

    def __repr__(self) -> str:
        return f"OpenAIEmbeddings({self.model!r}, base_url={self.endpoint.base_url!r})"

    def _check(self) -> None:
        try:
            _EmbeddingsOptions.model_validate(self)
            return
        except ValidationError as error:
            faults = describe(error)
        # Raised out here, since pydantic's error holds the input and would be the context.
        raise InvalidInputError(f"OpenAIEmbeddings: {faults}.")

    async def embed(self, texts: Sequence[str], connections: Connections) -> list[bytes]:
        """Make one request. Return a vector of little-endian float32 for each text."""
        reader = _EmbeddingsReader()
        timeouts = Timeouts(_CONNECT_TIMEOUT, self.timeout, self.timeout)
        exchange = Exchange(self._route, timeouts, reader, len(texts) * _MAX_DIMENSIONS * 8)
        try:
            await exchange.run(connections, dump({"model": self.model, "input": texts}).encode())
        except ModelError as error:
            if error.kind is not ErrorKind.TIMEOUT or error.status is not None:
                raise
            raise ModelError(
                f"{self.endpoint.base_url} gave no vectors in time. If it is that slow, "
                "raise the timeout of OpenAIEmbeddings.",
                kind=ErrorKind.TIMEOUT,
            ) from None
        vectors = [item.embedding for item in reader.items]
        if len(vectors) != len(texts) or len(set(map(len, vectors))) > 1:
            raise ModelError(
                f"{self.endpoint.base_url} did not give one vector of up to {_MAX_DIMENSIONS} "
                f"numbers for each text. Check that {self.model!r} is an embedding model.",
                kind=ErrorKind.INCOMPLETE,
            )
        packed = Vectors(struct.pack(f"<{len(vector)}f", *vector) for vector in vectors)
        packed.usage = Usage(reader.tokens)
        return packed
