"""Multi-tenant chat in a FastAPI app, on uvicorn.

Run this file to see it answer two users, or serve it: uvicorn examples.fastapi_app:app
"""

import asyncio
import socket
from typing import Annotated

import httpx
import uvicorn
from fastapi import FastAPI, Header, HTTPException

from runtime import Agent
from runtime.server import ChatApi, Identity
from runtime.testing import ScriptedModel

USERS = {"Bearer ann-key": Identity("acme", "ann"), "Bearer bob-key": Identity("acme", "bob")}


async def who(authorization: Annotated[str, Header()] = "") -> Identity:
    """Your own authentication goes here."""
    if authorization not in USERS:
        raise HTTPException(401, "Sign in first.")
    return USERS[authorization]


# For real use: Agent(OpenAIResponses("gpt-6-luna")), storage="sqlite:///chats.db" and resume=True.
chat = ChatApi(
    Agent(ScriptedModel(record=False)), identity=who, storage="memory://", client_instructions=False
)
app = FastAPI(lifespan=chat.lifespan)
app.include_router(chat.router)


async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api/v1"
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    ann, bob = ({"Authorization": key} for key in USERS)
    async with asyncio.TaskGroup() as tasks, httpx.AsyncClient(trust_env=False) as http:
        tasks.create_task(server.serve([listener]))
        reply = await http.post(f"{url}/chat/stream", json={"query": "Hello"}, headers=ann)
        print("Ann is told:", reply.raise_for_status().text)
        for name, headers in (("Ann", ann), ("Bob", bob)):
            page = await http.get(f"{url}/sessions/default_session/messages", headers=headers)
            print(name, "has", len(page.json()["messages"]), "messages.")
        server.should_exit = True


if __name__ == "__main__":
    asyncio.run(main())
