"""This project, with its default limits and durability."""

from contextlib import asynccontextmanager

from benchmarks.compare.contenders import CONTENDERS
from runtime import Agent, OpenAIChat, open_runtime


@asynccontextmanager
async def connect(args, database):
    async def ask(session, question, show):
        chat = rt.scope(tenant="bench", user=f"u{session}").session("chat")
        async with chat.stream(question) as turn:
            async for piece in turn.text():
                show(piece)

    agent = Agent(OpenAIChat("scripted", base_url=args.url, api_key="unused"))
    options = CONTENDERS[args.contender].options
    async with open_runtime(agent, storage=f"sqlite:///{database}", **options) as rt:
        yield ask
