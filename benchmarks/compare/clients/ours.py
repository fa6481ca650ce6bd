"""This project, with its default limits and durability."""

from contextlib import asynccontextmanager

from benchmarks.compare.contenders import CONTENDERS
from runtime import Agent, OpenAIChat, open_runtime


@asynccontextmanager
async def connect(args, database):
    async def ask(session, question):
        chat = rt.scope(tenant="bench", user=f"u{session}").session("chat")
        async with chat.stream(question) as turn:
            return "".join([piece async for piece in turn.text()])

    agent = Agent(OpenAIChat("scripted", base_url=args.url, api_key="unused"))
    fast = CONTENDERS[args.contender].fast
    async with open_runtime(agent, storage=f"sqlite:///{database}", fast=fast) as rt:
        yield ask
