"""`ChatApi`: the routers that a host mounts, and the lifespan of their runtime."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial
from typing import Any, Literal, get_args

from fastapi import APIRouter, Depends, HTTPException

from runtime import (
    Agent,
    Handler,
    InvalidInputError,
    Limits,
    Observer,
    Resume,
    Runtime,
    SessionKey,
    open_runtime,
)
from runtime.server import attachments, decisions, feeds, gateway, openai, search, sessions, turns
from runtime.server.body_limit import BodyLimit, room_for_files
from runtime.server.caller import WithOptions, admission, with_options
from runtime.server.console import routes as console
from runtime.server.errors import ErrorBody
from runtime.server.frontends.ag_ui import routes as ag_ui
from runtime.server.frontends.ai_sdk import routes as ai_sdk
from runtime.server.route import route_class
from runtime.server.sampling import with_sampling
from runtime.server.service import Service

Private = Literal["system", "tools", "reasoning"]
Routes = Literal["sessions", "gateway", "openai", "ai-sdk", "ag-ui"]

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Refused. A 429 has `Retry-After`."},
    "5XX": {"model": ErrorBody, "description": "Failed. A 503 has `Retry-After`."},
}


def _add_routes(router: APIRouter, routes: Collection[Routes], options: WithOptions) -> None:
    if "sessions" in routes:
        sessions.add_routes(router, options)
        search.add_routes(router)
        feeds.add_routes(router)
        turns.add_routes(router, options)
        decisions.add_routes(router, options)
        console.add_routes(router)
    if "gateway" in routes:
        gateway.add_routes(router, options)
    if "openai" in routes:
        openai.add_routes(router, options)
    if "ai-sdk" in routes:
        ai_sdk.add_routes(router, options)
    if "ag-ui" in routes:
        ag_ui.add_routes(router, options)
    if {"sessions", "ai-sdk", "ag-ui"} & set(routes):
        attachments.add_routes(router)


class ChatApi:
    """Conversations over HTTP, for a FastAPI app. docs/server.md describes the routes.

    Give `lifespan` to the app, and include `router` and `probes` in it. `agent`, `storage`,
    `redis`, `limits`, `retention`, `resume` and `call_workers` are passed to
    `runtime.open_runtime`.

    Args:
        identity: A FastAPI dependency that returns the caller's `Identity`, or raises.
        routes: Which groups of routes `router` has: any of "sessions", "gateway", "openai",
            "ai-sdk" and "ag-ui".
        options: A FastAPI dependency that returns a dict with any of a turn's `context`,
            `instructions` and `metadata`. It runs where a turn starts or is decided on.
        client_tools: Whether a turn is given the tools that its front end declares.
        client_instructions: Whether a client's system messages are added to the system prompt.
            By default they are on OpenAI's route, with a warning if the agent may have tools.
        reveal: What users may see besides questions and replies: any of "system", "tools" and
            "reasoning".
        tune: Returns a copy of an agent with a request's sampling options applied. It is called
            as the request arrives, and again in each process that runs the turn.
        observers: Functions that are told of the runtime's turns, such as `Metrics` and `Tracing`.
        max_body_bytes: A longer request body gets a 413.
        large_attachments: Whether a body may also have as many bytes of attachments as `limits`
            permit. Otherwise they count toward `max_body_bytes`.
    """

    def __init__(
        self,
        agent: Agent
        | Handler
        | Callable[[SessionKey], Agent | Handler | Awaitable[Agent | Handler]],
        *,
        identity: Callable[..., Any],
        storage: str,
        redis: str | None = None,
        limits: Limits | None = None,
        retention: timedelta | None = None,
        reveal: Collection[Private] = (),
        tune: Callable[[Any, Mapping[str, Any]], Agent | Handler] = with_sampling,
        observers: Sequence[Observer] = (),
        max_body_bytes: int = 4 * 1024 * 1024,
        resume: bool | Resume = False,
        large_attachments: bool = False,
        call_workers: int = 0,
        routes: Collection[Routes] = ("sessions", "gateway", "openai"),
        options: Callable[..., Any] | None = None,
        client_tools: bool = False,
        client_instructions: bool | None = None,
    ) -> None:
        if not callable(identity):
            raise InvalidInputError("identity must be a dependency that returns an Identity.")
        if not set(reveal) <= set(get_args(Private)):
            raise InvalidInputError("reveal must be a list of 'system', 'tools' and 'reasoning'.")
        if type(max_body_bytes) is not int or max_body_bytes < 1:
            raise InvalidInputError("max_body_bytes must be a whole number, 1 or more.")
        if type(large_attachments) is not bool:
            raise InvalidInputError("large_attachments must be True or False.")
        if not (isinstance(routes, Collection) and all(r in get_args(Routes) for r in routes)):
            raise InvalidInputError(f"routes must be a list of any of {get_args(Routes)}.")
        if options is not None and not callable(options):
            raise InvalidInputError("options must be a dependency that returns a dict.")
        if type(client_tools) is not bool:
            raise InvalidInputError("client_tools must be True or False.")
        if not isinstance(client_instructions, bool | None):
            raise InvalidInputError("client_instructions must be True or False.")
        opener = partial(
            open_runtime,
            agent,
            storage=storage,
            redis=redis,
            limits=limits,
            retention=retention,
            tune=tune,
            call_workers=call_workers,
            observers=observers,
        )
        opener(resume=resume)  # Checks the arguments now. Nothing opens until it is entered.
        self._service = Service(
            agent=agent,
            opener=opener,
            resume=Resume() if resume is True else resume or None,
            limits=limits or Limits(),
            observers=tuple(observers),
            reveal=frozenset(reveal),
            tune=tune,
            client_tools=client_tools,
            client_instructions=client_instructions,
            warns_of_instructions=client_instructions is None and "openai" in routes,
        )
        file_room = room_for_files(limits or Limits()) if large_attachments else 0
        self.router = APIRouter(
            route_class=route_class(BodyLimit(max_body_bytes, file_room)),
            dependencies=[Depends(admission(self._service, identity))],
            responses=_ERRORS,
        )
        """The routes of conversations. Each of them requires an identity."""
        _add_routes(self.router, routes, with_options(options))
        self.probes = APIRouter(route_class=route_class(BodyLimit(max_body_bytes)))
        """The routes /health and /ready, which need no identity."""
        for name, probe in (("health", self._health), ("ready", self._ready)):
            self.probes.get(f"/{name}", name=name, responses={503: {"model": ErrorBody}})(probe)
            # Some load balancers and uptime monitors ask with HEAD.
            self.probes.head(f"/{name}", include_in_schema=False)(probe)

    @property
    def runtime(self) -> Runtime:
        """The runtime, for the host's own routes. It is open for the length of `lifespan`."""
        return self._service.runtime

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Give this to the app, or enter it within a lifespan of your own."""
        return self._service.running()

    def begin_shutdown(self) -> None:
        """Close the streams of waiting turns and, with `resume`, hand turns over and take no more.

        SIGTERM does this by itself, if the server handled that signal when `lifespan` began. Call
        it if you stop the server in another way, before that drains or drops its requests.
        """
        self._service.begin_shutdown()

    async def _health(self) -> dict[str, str]:
        """Whether the process answers, and its runtime has not failed."""
        if self._service.has_failed:
            raise HTTPException(503, "The server's runtime has failed. Restart the process.")
        return {"status": "ok"}

    async def _ready(self) -> dict[str, str]:
        """Whether new turns are taken."""
        if not self._service.ready:
            raise HTTPException(503, "The server is starting or stopping.")
        if not await self._service.storage_answers():
            raise HTTPException(503, "The server's storage does not answer, or takes no writes.")
        return {"status": "ready"}
