"""Apps for gunicorn. Each answers with its own process id, and that of its call worker."""

import os
from contextlib import ExitStack, asynccontextmanager

from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI

from runtime import Agent, open_runtime
from tests.workers.models import Obedient


def opened():
    return open_runtime(Agent(Obedient()), storage="memory://", call_workers=1)


async def pids(rt):
    reply = await rt.scope("acme", "ann").session("main").send("where")
    return [os.getpid(), int(reply.text)]


@asynccontextmanager
async def lifespan(app):
    async with opened() as app.state.rt:
        yield


asgi = FastAPI(lifespan=lifespan)


@asgi.get("/")
async def answer():
    return await pids(asgi.state.rt)


def wsgi(environ, start_response):
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        rt = stack.enter_context(portal.wrap_async_context_manager(opened()))
        start_response("200 OK", [])
        return [str(portal.call(pids, rt)).encode()]
