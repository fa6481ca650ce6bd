"""What surrounds every route: a cap on the body, and errors in one shape.

A router can bring neither middleware nor exception handlers to its host, so a route class does it.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import Scope

from runtime import ClosedError, ModelError, SessionRuntimeError, StorageError
from runtime.server.body_limit import BodyLimit
from runtime.server.caller import is_admitted
from runtime.server.errors import INTERNAL, StillOpenError, to_api_error, to_response
from runtime.server.replies import log

_KNOWN = (SessionRuntimeError, RequestValidationError, HTTPException)
_CLIENT_LEFT = 499  # Only the access log sees it.
_NO_RETRY = "runtime.server.no_retry"


def forbid_retry(request: Request) -> None:
    """If this request fails from now on, tell OpenAI's clients not to send it again."""
    request.scope[_NO_RETRY] = True


def route_class(limit: BodyLimit) -> type[APIRoute]:
    class ChatRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    return await handle(await limit.apply(request))
                except ClientDisconnect:
                    return Response(status_code=_CLIENT_LEFT)
                except Exception as error:
                    if not (isinstance(error, _KNOWN) or is_admitted(request)):
                        raise  # It is from the host's dependency, and for the host's handlers.
                    report(error)
                    response = to_response(error)
                    if _NO_RETRY in request.scope:
                        response.headers["x-should-retry"] = "false"
                    return response

            return guarded

    return ChatRoute


def yielding(base: type[APIRoute]) -> type[APIRoute]:
    """Return a class of routes that give way to the host's own, even to one added later."""

    class YieldingRoute(base):  # type: ignore[valid-type,misc]
        def matches(self, scope: Scope) -> tuple[Match, Scope]:
            match, child_scope = super().matches(scope)
            return Match.PARTIAL if match is Match.FULL else match, child_scope

    return YieldingRoute


def report(error: Exception) -> None:
    """Log the cause of an error, but not a provider's message, which may quote the prompt."""
    if isinstance(error, StillOpenError) and isinstance(error.__cause__, StorageError):
        error = error.__cause__
    if isinstance(error, ModelError):
        log.warning("A model call failed: %s, HTTP status %s.", error.kind, error.status)
    elif isinstance(error, StorageError | ClosedError):
        log.warning("A request failed: %s", error)
    elif to_api_error(error) is INTERNAL:
        log.error("A request failed.", exc_info=error)
