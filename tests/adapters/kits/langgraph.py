from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI
from langsmith import configure
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

from runtime.adapters import LangGraph
from tests.adapters.kits import SYSTEM

configure(enabled=False)  # No trace is sent, whatever the environment says.


@asynccontextmanager
async def open_model(base_url, name="scripted", **settings):
    # By default all models share their clients, which would outlive the test's loop.
    async with DefaultAsyncHttpxClient() as client:
        with DefaultHttpxClient() as sync_client:
            yield ChatOpenAI(
                model=name,
                base_url=base_url,
                api_key="dummy-key",
                max_retries=0,
                stream_usage=True,
                http_client=sync_client,
                http_async_client=client,
                **settings,
            )


@asynccontextmanager
async def adapted(base_url, *, tools=(), needs_approval=(), settings=None, **options):
    reviewed = {each.__name__: True for each in needs_approval}
    async with open_model(base_url, **settings or {}) as model:
        agent = create_agent(
            model,
            [*tools, *needs_approval],
            system_prompt=SYSTEM,
            middleware=[HumanInTheLoopMiddleware(reviewed)] if reviewed else [],
        )
        yield LangGraph(agent, **options)
