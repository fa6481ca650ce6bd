"""What the models of all providers have in common: an address, a key, options and time-outs."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from runtime.errors import InvalidInputError
from runtime.models.exchange import Exchange, ReplyReader, Timeouts
from runtime.models.keys import KeyFunction
from runtime.models.route import Route
from runtime.models.wire import dump
from runtime.validation import describe
from runtime.values.limits import RateLimit
from runtime.values.messages import is_empty
from runtime.values.model import (
    Completion,
    Connections,
    EmptyReplyError,
    Endpoint,
    LlmCall,
    Prompt,
    Sink,
)


class ModelOptions(BaseModel):
    """What every model accepts."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, from_attributes=True)

    model: str = Field(pattern=r"\S")
    base_url: str | None
    api_key: str | KeyFunction | None
    temperature: NonNegativeFloat | None
    top_p: float | None = Field(ge=0, le=1)
    max_tokens: PositiveInt | None
    stop: str | Sequence[str] | None
    extra_headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    max_retries: NonNegativeInt
    connect_timeout: PositiveFloat
    first_token_timeout: PositiveFloat
    progress_timeout: PositiveFloat
    rate_limit: RateLimit | None


@dataclass(frozen=True, repr=False)
class HttpModel(ABC):
    """The base of a provider's model, which adds its route, its request and its reader."""

    _options: ClassVar[type[ModelOptions]]

    model: str
    _: KW_ONLY
    base_url: str | None = None
    api_key: str | KeyFunction | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = field(default=None, compare=False)
    extra_headers: Mapping[str, str] | None = field(default=None, compare=False)
    extra_body: Mapping[str, Any] | None = field(default=None, compare=False)
    max_retries: int = 2
    connect_timeout: float = 10.0
    first_token_timeout: float = 120.0
    progress_timeout: float = 60.0
    rate_limit: RateLimit | None = None

    endpoint: Endpoint = field(init=False)
    # Copies of the mutable arguments, so that changing those later changes nothing.
    _route: Route = field(init=False)
    _fields: Mapping[str, Any] = field(init=False, hash=False)
    _author: str = field(init=False)

    def __post_init__(self) -> None:
        self._check()
        route = self._find_route()
        stop = [self.stop] if self.stop and isinstance(self.stop, str) else [*(self.stop or ())]
        fields = self._fixed_fields(route, stop or None, self._copy_extra_body())
        # The path is part of the identity, since one server may speak two protocols, and state
        # that one of them left in a reply means nothing to the other.
        identity = f"{route.url.partition('?')[0]} {self.model}"
        author = hashlib.sha256(identity.encode()).hexdigest()[:16]
        vars(self).update(
            endpoint=Endpoint(route.base_url, self.model, route.credential),
            _route=route,
            _fields=fields,
            _author=author,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self.endpoint.base_url!r})"

    @abstractmethod
    def render(self, prompt: Prompt) -> str: ...

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        """Make one attempt at `call`, and give the reply to `sink` as it arrives."""
        reader = self._reader(call, sink)
        return await self._exchange(call.text, connections, reader, sink.max_bytes)

    async def _exchange(
        self, body: str, connections: Connections, reader: ReplyReader, max_bytes: int
    ) -> Completion:
        timeouts = Timeouts(self.connect_timeout, self.first_token_timeout, self.progress_timeout)
        await Exchange(self._route, timeouts, reader, max_bytes).run(connections, body.encode())
        completion = reader.completion()
        if is_empty(completion.message):
            after = ", with only reasoning" if completion.message.reasoning else ""
            raise EmptyReplyError.of(
                completion, f"{self._route.base_url} sent an empty reply{after}."
            )
        return completion

    @abstractmethod
    def _find_route(self) -> Route: ...

    @abstractmethod
    def _fixed_fields(
        self, route: Route, stop: list[str] | None, extra_body: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the fields that every request has."""

    @abstractmethod
    def _reader(self, call: LlmCall, sink: Sink) -> ReplyReader: ...

    def _check(self) -> None:
        try:
            self._options.model_validate(self)
            return
        except ValidationError as error:
            faults = describe(error)
        # Raised out here, since pydantic's error holds the input and would be the context.
        raise InvalidInputError(f"{type(self).__name__}: {faults}.")

    def _copy_extra_body(self) -> dict[str, Any]:
        if not self.extra_body:
            return {}
        try:
            body: dict[str, Any] = json.loads(dump(dict(self.extra_body)))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"extra_body must hold only JSON values: {error}.") from None
        if "messages" in body:
            raise InvalidInputError("extra_body cannot set messages: they come from the session.")
        if not isinstance(body.get("tools"), list | None):
            raise InvalidInputError("tools in extra_body must be a list.")
        return body
