"""One agent on Chat Completions, with a `SQLiteSession` for each conversation, kept open."""

from contextlib import ExitStack, asynccontextmanager, closing
from functools import cache

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, set_tracing_disabled
from openai.types.responses import ResponseTextDeltaEvent

from benchmarks.compare.clients.transport import openai_client


@asynccontextmanager
async def connect(args, database):
    @cache
    def stored(session):
        return opened.enter_context(closing(SQLiteSession(session, database)))

    async def ask(session, question, show):
        result = Runner.run_streamed(agent, question, session=stored(session))
        async for event in result.stream_events():
            if event.type == "raw_response_event" and isinstance(
                event.data, ResponseTextDeltaEvent
            ):
                show(event.data.delta)

    set_tracing_disabled(True)
    async with openai_client(args) as client:
        agent = Agent(name="chat", model=OpenAIChatCompletionsModel("scripted", client))
        with ExitStack() as opened:
            yield ask
