"""Pydantic AI in a DBOS workflow for each turn, on SQLite.

The history is an argument of the workflow, so that a recovered turn has it. Text goes straight to
the reader from inside the model's step, since a durable stream would commit each piece.
"""

from contextlib import asynccontextmanager

from dbos import DBOS
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.compare.clients.transport import openai_client


@asynccontextmanager
async def connect(args, database):
    histories, readers = {}, {}

    async def forward(context, events):
        show = readers[context.deps]
        async for event in events:
            if isinstance(event, PartStartEvent):
                show(event.part.content)
            elif isinstance(event, PartDeltaEvent):
                show(event.delta.content_delta)

    @DBOS.workflow()
    async def take_turn(session, question, history):
        return (await agent.run(question, message_history=history, deps=session)).new_messages()

    async def ask(session, question, show):
        readers[session] = show
        history = histories.setdefault(session, [])
        history += await take_turn(session, question, history)

    DBOS(
        config={
            "name": "compare",
            "system_database_url": f"sqlite:///{database}",
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    async with openai_client(args) as client:
        agent = Agent(
            OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client)),
            name="chat",
            deps_type=str,
            capabilities=[DBOSDurability(event_stream_handler=forward)],
        )
        DBOS.launch()
        try:
            yield ask
        finally:
            DBOS.destroy()
