"""The dependencies of a route: who is calling, and their access to the service."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Depends, Header, Request

from runtime import Agent, Attachment, Handler, InvalidInputError, Session
from runtime.server.identity import BadIdentityError, Identity
from runtime.server.observing import Operation
from runtime.server.sampling import model_name
from runtime.server.service import Service
from runtime.server.views import BodyWithUploads

_SCOPE_KEY = "runtime.server.caller"


@dataclass(frozen=True, slots=True)
class Caller:
    service: Service
    identity: Identity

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
        route: Literal["turns", "gateway"],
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
