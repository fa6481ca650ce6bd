"""A model on any server that speaks OpenAI's Chat Completions."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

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

from runtime.models.exchange import Exchange, Timeouts
from runtime.models.openai import request
from runtime.models.openai.reader import ChatReader
from runtime.models.route import Route
from runtime.models.wire import dump
from runtime.values.errors import InvalidInputError
from runtime.values.limits import RateLimit
from runtime.values.model import Completion, Connections, Endpoint, LlmCall, Prompt, Sink
from runtime.values.settings import describe

_OPENAI_URL = "https://api.openai.com/v1"


class _Options(BaseModel):
    """What `OpenAIChat` accepts."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, from_attributes=True)

    model: str = Field(pattern=r"\S")
    base_url: str | None
    api_key: str | None
    temperature: NonNegativeFloat | None
    top_p: float | None = Field(ge=0, le=1)
    max_tokens: PositiveInt | None
    stop: str | Sequence[str] | None
    seed: int | None
    extra_headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    max_retries: NonNegativeInt
    connect_timeout: PositiveFloat
    first_token_timeout: PositiveFloat
    progress_timeout: PositiveFloat
    rate_limit: RateLimit | None


@dataclass(frozen=True, repr=False)
class OpenAIChat:
    """A model's name, address, key and options. docs/providers.md describes each.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY.
    """

    model: str
    _: KW_ONLY
    base_url: str | None = None
    api_key: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = field(default=None, compare=False)
    seed: int | None = None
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
        options = {
            "model": self.model,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "stop": ([self.stop] if isinstance(self.stop, str) else [*self.stop])
            if self.stop
            else None,
            "seed": self.seed,
        }
        fields = request.fixed_fields(route.host, self.max_tokens, options, self._copy_extra_body())
        author = hashlib.sha256(f"{route.base_url} {self.model}".encode()).hexdigest()[:16]
        vars(self).update(
            endpoint=Endpoint(route.base_url, self.model, route.credential),
            _route=route,
            _fields=fields,
            _author=author,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self.endpoint.base_url!r})"

    def render(self, prompt: Prompt) -> str:
        return request.render(prompt, self._fields, self._author)

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        reader = ChatReader(sink, self._route, self._author)
        timeouts = Timeouts(self.connect_timeout, self.first_token_timeout, self.progress_timeout)
        exchange = Exchange(self._route, timeouts, reader, sink.max_bytes)
        await exchange.run(connections, call.text.encode())
        return reader.completion()

    def _check(self) -> None:
        try:
            _Options.model_validate(self)
            return
        except ValidationError as error:
            faults = describe(error)
        # Raised out here, since pydantic's error holds the input and would be the context.
        raise InvalidInputError(f"OpenAIChat: {faults}.")

    def _find_route(self) -> Route:
        base_url = self.base_url
        if base_url is None:
            base_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL
        key = os.environ.get("OPENAI_API_KEY", "") if self.api_key is None else self.api_key
        headers = {"authorization": f"Bearer {key.strip()}"} if key.strip() else {}
        return Route.build(base_url, "/chat/completions", {**headers, **(self.extra_headers or {})})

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
