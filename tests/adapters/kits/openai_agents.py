from contextlib import asynccontextmanager

import agents
from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, function_tool
from openai import AsyncOpenAI

from runtime.adapters import OpenAIAgents
from tests.adapters.kits import SYSTEM

agents.set_tracing_disabled(True)  # It would send traces to OpenAI.


@asynccontextmanager
async def open_model(base_url, kind=OpenAIChatCompletionsModel):
    async with AsyncOpenAI(base_url=base_url, api_key="dummy-key", max_retries=0) as client:
        yield kind("scripted", client)


@asynccontextmanager
async def adapted(base_url, *, tools=(), needs_approval=(), settings=None, **options):
    tools = [
        function_tool(f, needs_approval=f in needs_approval) for f in (*tools, *needs_approval)
    ]
    async with open_model(base_url) as model:
        settings = ModelSettings(**settings or {})
        agent = Agent(
            "Shop", instructions=SYSTEM, model=model, tools=tools, model_settings=settings
        )
        yield OpenAIAgents(agent, **options)
