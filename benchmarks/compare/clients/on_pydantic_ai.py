"""One agent on Chat Completions. The package has no SQLite store, so history stays in memory."""

from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.compare.clients.transport import openai_client


@asynccontextmanager
async def connect(args, _database):
    histories = {}

    async def ask(session, question, show):
        async with agent.run_stream(question, message_history=histories.get(session)) as result:
            # By default it holds text back for 0.1 s. The others hand it over as it comes.
            async for piece in result.stream_text(delta=True, debounce_by=None):
                show(piece)
        histories[session] = result.all_messages()

    async with openai_client(args) as client:
        agent = Agent(OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client)))
        yield ask
