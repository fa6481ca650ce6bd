"""What a LangGraph session costs on disk, here and with LangGraph's own checkpointer.

    python -m benchmarks.langgraph_state

Each question and answer has 200 characters. Ours is the growth of a SQLite file. LangGraph's is the
bytes that `InMemorySaver` holds, which is what a database would be given before its own overhead.
"""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import before_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langsmith import configure

from runtime import Agent, OpenAIChat, SlidingWindow, open_runtime
from runtime.adapters import LangGraph
from runtime.testing import ScriptedServer, ToolCall

TEXT = "word " * 40
SIZES = (25, 100)


class State(AgentState):
    notes: str


@before_agent(state_schema=State)
async def take_notes(state, runtime):
    return None if "notes" in state else {"notes": "n" * 1000}


async def refund(order: int) -> str:
    """Refund an order."""
    return "Refunded."


def with_a_tool(prompt):
    is_question = prompt.messages[-1].role == "user"
    return ToolCall("call", "refund", '{"order": 42}') if is_question else TEXT


async def ours(agent, turns):
    with TemporaryDirectory() as folder:
        path, sizes = Path(folder, "chats.db"), []
        for count in (0, turns):
            async with open_runtime(agent, storage=f"sqlite:///{path}") as rt:
                for _ in range(count):
                    await rt.scope("acme", "ann").session("support").send(TEXT)
            sizes.append(size_of(path))
    return sizes[1] - sizes[0]


def size_of(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM")
    return path.stat().st_size


async def theirs(graph, turns):
    graph = graph.copy({"checkpointer": (saver := InMemorySaver())})
    for _ in range(turns):
        await graph.ainvoke({"messages": [TEXT]}, {"configurable": {"thread_id": "1"}})
    return bytes_in([saver.storage, saver.writes, saver.blobs])


def bytes_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(bytes_in, value))
    return len(value) if isinstance(value, bytes) else 0


async def main():
    configure(enabled=False)
    print(f"kB a turn, over {SIZES[0]} and {SIZES[1]} turns")
    memory = SlidingWindow(20)
    for name, script, middleware in (
        ("Text", lambda prompt: TEXT, []),
        ("One tool call", with_a_tool, []),
        ("Text, 1 kB of state", lambda prompt: TEXT, [take_notes]),
    ):
        async with ScriptedServer(script) as server:
            access = {"base_url": server.base_url, "api_key": "dummy-key"}
            model = ChatOpenAI(model="scripted", stream_usage=True, **access)
            graph = create_agent(model, [refund], middleware=middleware)
            plain = Agent(OpenAIChat("scripted", **access), tools=[refund], memory=memory)
            for label, measure, subject in (
                ("Agent", ours, plain),
                ("LangGraph adapter", ours, LangGraph(graph, memory=memory)),
                ("InMemorySaver", theirs, graph),
            ):
                sizes = [await measure(subject, turns) / turns / 1000 for turns in SIZES]
                print(f"{name:<22}{label:<20}", *(f"{size:8.1f}" for size in sizes), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
