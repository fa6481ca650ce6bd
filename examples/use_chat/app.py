"""A `useChat` page whose replies outlive a reload of the page and a restart of the server.

In this folder:

    npm install && npm run build
    uvicorn app:app --timeout-graceful-shutdown 1

Open http://127.0.0.1:8000, send a long message, and reload or restart while it is echoed.
For a real model, set MODEL and OPENAI_API_KEY.
"""

import os
from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from runtime import Agent, Limits, OpenAIChat
from runtime.server import ChatApi, Identity
from runtime.testing import ScriptedModel


def who() -> Identity:
    """Your own authentication goes here. As it is, every visitor is the same user."""
    return Identity("demo", "visitor")


name = os.environ.get("MODEL")
chat = ChatApi(
    Agent(OpenAIChat(name) if name else ScriptedModel(chunk_delay=0.4, record=False)),
    identity=who,
    routes=["ai-sdk"],
    storage="sqlite:///chats.db",
    resume=True,
    limits=Limits(shutdown_grace=1),
)
app = FastAPI(lifespan=chat.lifespan)
app.include_router(chat.router)
app.mount("/", StaticFiles(directory=Path(__file__).parent / "dist", html=True))
