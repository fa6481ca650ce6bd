from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from runtime.adapters import PydanticAI
from tests.adapters.kits import SYSTEM


@asynccontextmanager
async def open_model(base_url, kind=OpenAIChatModel, name="scripted"):
    async with AsyncOpenAI(base_url=base_url, api_key="dummy-key", max_retries=0) as client:
        yield kind(name, provider=OpenAIProvider(openai_client=client))


@asynccontextmanager
async def adapted(base_url, *, tools=(), needs_approval=(), settings=None, **options):
    tools = [*tools, *(Tool(each, requires_approval=True) for each in needs_approval)]
    async with open_model(base_url) as model:
        agent = Agent(model, instructions=SYSTEM, tools=tools, model_settings=settings)
        yield PydanticAI(agent, **options)
