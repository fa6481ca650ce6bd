"""The app that `session-runtime serve` runs."""

import asyncio
import logging
import multiprocessing
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Annotated, get_args

import anyio
from anyio.abc import TaskStatus
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from runtime import Agent, Limits, Recall, RollingSummary, model_for
from runtime.server.api import ChatApi, Private, Routes
from runtime.server.console import console_router
from runtime.server.errors import to_response
from runtime.server.gateway import ReplyAborted
from runtime.server.keys import Keys
from runtime.server.loading import load_agent
from runtime.server.metrics import Metrics
from runtime.server.operator import operator_router
from runtime.server.replies import REPLAYED
from runtime.server.sampling import with_sampling
from runtime.server.settings import Settings
from runtime.server.tracing import Tracing
from runtime.testing import ScriptedModel

# How `serve` hands its settings, as JSON, to the processes that uvicorn starts.
HANDOVER = "_SESSION_RUNTIME_SETTINGS"
# How it names the folder in which several workers share their figures.
FIGURES_FOLDER = "_SESSION_RUNTIME_FIGURES"
# How a worker tells `serve` that its runtime has failed. uvicorn has no handler for this one.
RUNTIME_FAILED = signal.SIGABRT


def worker_app() -> FastAPI:
    logging.getLogger("uvicorn.access").addFilter(_without_query)
    logging.getLogger("uvicorn.error").addFilter(_abort_in_one_line)
    settings = Settings.model_validate_json(os.environ[HANDOVER])
    return build_app(settings, _tell_serve, os.environ.get(FIGURES_FOLDER) or None)


def _tell_serve() -> None:
    """A lone worker runs in the process of `serve`. Several are its children."""
    parent = multiprocessing.parent_process()
    if parent is not None and not parent.is_alive():
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid() if parent is None else os.getppid(), RUNTIME_FAILED)


def _without_query(record: logging.LogRecord) -> bool:
    """Keep what users search for out of the access log."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            each.partition("?")[0] if isinstance(each, str) else each for each in record.args
        )
    return True


def _abort_in_one_line(record: logging.LogRecord) -> bool:
    """Log `ReplyAborted` with no traceback, since the gateway raises it on purpose."""
    if record.exc_info and isinstance(error := record.exc_info[1], ReplyAborted):
        record.msg, record.args, record.exc_info = "A reply was cut off: %s", (str(error),), None
    return True


async def _unrouted(request: Request, error: Exception) -> Response:
    return to_response(error)


def _agent(settings: Settings) -> Agent:
    model = (
        ScriptedModel(chunk_delay=0.03, record=False)
        if settings.model is None
        else model_for(
            settings.api,
            settings.model,
            base_url=settings.base_url,
            reasoning_effort=settings.reasoning_effort,
        )
    )
    return Agent(
        model,
        system=settings.system or None,
        tools=[table.to_server(name) for name, table in settings.mcp.items()],
        memory=RollingSummary(model=model if settings.summaries else None),
        recall=Recall() if settings.recall else None,
    )


def build_app(
    settings: Settings, on_failure: Callable[[], None] = lambda: None, folder: str | None = None
) -> FastAPI:
    keys = Keys(settings.key, settings.operator_key)
    metrics = Metrics(folder=folder)
    provider = "anthropic" if settings.api == "anthropic" else "openai"
    chat = ChatApi(
        _agent(settings) if settings.app is None else load_agent(settings.app),
        identity=keys.identify,
        routes=get_args(Routes),
        client_tools=True,
        client_instructions=settings.client_instructions,
        storage=settings.storage,
        redis=settings.redis,
        resume=settings.resume,
        large_attachments=settings.large_attachments,
        call_workers=settings.call_workers,
        limits=Limits(
            shutdown_grace=settings.grace,
            max_silence=settings.max_silence,
            tenants=settings.tenants,
            default_tenant=settings.default_tenant,
        ),
        # A model's reasoning often quotes its system prompt, and an app's tools may be private.
        reveal=() if settings.system or settings.app else get_args(Private),
        # The echo model ignores sampling options, so that clients which always send them work.
        tune=(lambda agent, sampling: agent) if settings.echoes else with_sampling,
        observers=[metrics, Tracing(provider_name=provider if settings.model else None)],
    )
    app = FastAPI(
        title="session-runtime",
        version=version("session-runtime"),
        lifespan=partial(_draining, chat, on_failure),
        docs_url=None,  # These pages load scripts from other sites.
        redoc_url=None,
        exception_handlers={HTTPException: _unrouted},
    )
    if settings.cors:
        # Keys come in a header, so no page is allowed to send cookies.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Should-Retry", "X-Turn-Number", REPLAYED],
        )
    app.include_router(chat.router)
    app.include_router(chat.probes)

    async def is_operator(checked: Annotated[None, Depends(keys.require_operator)]) -> bool:
        return True

    app.include_router(operator_router(chat, metrics, operator=is_operator))
    app.include_router(console_router())
    app.get("/", include_in_schema=False)(lambda: RedirectResponse("console/"))
    return app


@asynccontextmanager
async def _draining(
    chat: ChatApi, on_failure: Callable[[], None], app: FastAPI
) -> AsyncIterator[None]:
    """On a signal, let open turns end before telling uvicorn, which stops listening at once.

    Meanwhile /ready answers 503, and clients can still resume and cancel. A second Ctrl-C goes
    straight to uvicorn. If the runtime fails, uvicorn would go on serving, so `on_failure` is
    called.
    """
    loop, stop = asyncio.get_running_loop(), anyio.Event()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    heard: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_signal(number: int, frame: object) -> None:
        # Only Ctrl-C is handed back to uvicorn. A worker can get SIGTERM twice, from its parent
        # and from the system, and the second must not cut the grace short.
        signal.signal(signal.SIGINT, handlers[signal.SIGINT])
        heard.append(number)
        loop.call_soon_threadsafe(stop.set)

    async def run(*, task_status: TaskStatus[None]) -> None:
        try:
            async with chat.lifespan():
                for number in handlers:
                    signal.signal(number, on_signal)
                task_status.started()
                await stop.wait()
        finally:
            restore()
        if heard:
            signal.raise_signal(heard[0])

    has_started = False
    try:
        async with anyio.create_task_group() as tasks:
            await tasks.start(run)
            has_started = True
            yield
            stop.set()
    except Exception:
        if has_started:
            on_failure()
        raise
