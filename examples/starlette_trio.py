"""Chat mounted in a Starlette app, on hypercorn and trio.

Run this file to see a turn's events, or serve it: hypercorn -k trio examples.starlette_trio:app
"""

from functools import partial

import httpx
import hypercorn.trio
import trio
from fastapi import FastAPI, HTTPException, Request
from starlette.applications import Starlette
from starlette.routing import Mount

from runtime import Agent
from runtime.server import ChatApi, Identity
from runtime.testing import ScriptedModel

USERS = {"Bearer ann-key": Identity("acme", "ann")}


async def who(request: Request) -> Identity:
    """Your own authentication goes here. `request.user` and `request.session` work as usual."""
    if identity := USERS.get(request.headers.get("Authorization")):
        return identity
    raise HTTPException(401, "Sign in first.")


chat = ChatApi(
    Agent(ScriptedModel(record=False)), identity=who, storage="memory://", client_instructions=False
)
routes = FastAPI()
routes.include_router(chat.router)
# A mounted app's lifespan is never run, so the outer one takes it.
app = Starlette(routes=[Mount("/chat", routes)], lifespan=chat.lifespan)


async def main():
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", loglevel="warning")
    done = trio.Event()
    async with trio.open_nursery() as nursery:
        serve = partial(hypercorn.trio.serve, app, config, shutdown_trigger=done.wait)
        (address,) = await nursery.start(serve)
        turns = f"{address}/chat/api/v1/sessions/orders/turns"
        headers = {"Authorization": "Bearer ann-key"}
        async with httpx.AsyncClient(headers=headers, trust_env=False) as http:
            turn = (await http.post(turns, json={"text": "Hello"})).json()
            events = await http.get(f"{turns}/{turn['number']}/events")
            print(events.raise_for_status().text)
        done.set()


if __name__ == "__main__":
    trio.run(main)
