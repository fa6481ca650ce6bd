"""The dependencies of a route: who is calling, and their access to the service."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from fastapi import Depends, Header, Request, params

from runtime import (
    Agent,
    Attachment,
    BadIdentityError,
    Handler,
    Identity,
    InvalidInputError,
    Operation,
    Session,
)
from runtime.server.sampling import model_name
from runtime.server.service import Service
from runtime.server.views import BodyWithUploads

_SCOPE_KEY = "runtime.server.caller"
_HOST_OPTIONS = ("context", "instructions", "metadata")

# What a route that starts a turn, or carries one on, lists as its `dependencies`.
WithOptions = Sequence[params.Depends]


@dataclass(frozen=True, slots=True)
class Caller:
    service: Service
    identity: Identity
    # What the host's `options` dependency gave, on the routes that have it.
    host_options: Mapping[str, Any] = field(default_factory=dict)

    def options(self, **own: Any) -> dict[str, Any]:
        """Return the options of a turn: the route's `own`, and the host's."""
        host = self.host_options
        options = {**host, **own}
        if host.get("instructions"):
            both = (host["instructions"], own.get("instructions"))
            options["instructions"] = "\n\n".join(filter(None, both))
        if host.get("metadata"):
            options["metadata"] = {**(own.get("metadata") or {}), **host["metadata"]}
        return options

    @property
    def context(self) -> Any:
        return self.host_options.get("context")

    def session(self, conversation: str) -> Session:
        if conversation in (".", ".."):
            raise InvalidInputError("No URL can name the conversation '.' or '..'. Choose another.")
        return self.service.scope(self.identity).session(conversation)

    async def attachments(self, body: BodyWithUploads) -> list[Attachment] | None:
        if not body.attachments:
            return None
        return await self.service.decode(self.identity.tenant, body.decode)

    def question(
        self,
        route: Literal["turns", "gateway", "ai-sdk", "ag-ui"],
        conversation: str,
        text: str,
        request_id: str | None,
    ) -> Operation:
        agent = self.service.agent
        return Operation(
            route=route,
            identity=self.identity,
            conversation=self.session(conversation).key.conversation,
            messages=[{"role": "user", "content": text}],
            model=model_name(agent) if isinstance(agent, Agent | Handler) else None,
            request_id=request_id,
        )


def admission(service: Service, identify: Callable[..., Any]) -> Callable[..., Awaitable[None]]:
    """Make the dependency of the whole router, so that no route can be without it."""

    async def admit(request: Request, identity: Annotated[Any, Depends(identify)]) -> None:
        if not isinstance(identity, Identity):
            raise BadIdentityError(
                f"The identity dependency returned a {type(identity).__name__}. "
                "Return an Identity, or raise HTTPException(401)."
            )
        request.scope[_SCOPE_KEY] = Caller(service, identity)

    return admit


def with_options(options: Callable[..., Any] | None) -> WithOptions:
    if options is None:
        return ()

    async def configure(request: Request, given: Annotated[Any, Depends(options)]) -> None:
        if caller := request.scope.get(_SCOPE_KEY):
            request.scope[_SCOPE_KEY] = replace(caller, host_options=_check_host_options(given))

    return [Depends(configure)]


def _check_host_options(given: object) -> Mapping[str, Any]:
    """A fault here is the host's, so it is a `TypeError`: logged, and answered with a 500."""
    given = {} if given is None else given
    if not (
        isinstance(given, Mapping)
        and all(name in _HOST_OPTIONS for name in given)
        and isinstance(given.get("instructions"), str | None)
        and isinstance(given.get("metadata"), Mapping | None)
    ):
        raise TypeError(
            "The options dependency must return None, or a dict with any of context, "
            "instructions (a str) and metadata (a mapping)."
        )
    return given


def is_admitted(request: Request) -> bool:
    return _SCOPE_KEY in request.scope


async def _admitted(request: Request) -> Caller | None:
    # None if the host's dependency lacks a parameter. FastAPI then refuses, and calls no route.
    return request.scope.get(_SCOPE_KEY)


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


Admitted = Annotated[Caller, Depends(_admitted)]
UntilSent = Annotated[AsyncExitStack, Depends(_until_sent)]
RequestId = Annotated[
    str | None,
    Header(alias="Idempotency-Key", description="Makes the request safe to repeat."),
]
