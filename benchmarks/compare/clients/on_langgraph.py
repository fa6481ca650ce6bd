"""The smallest chat graph: one node, with the SQLite checkpointer at its default durability."""

from contextlib import asynccontextmanager

from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.compare.clients.transport import http_client


@asynccontextmanager
async def connect(args, database):
    async def chat(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def ask(session, question, show):
        stream = graph.astream(
            {"messages": [{"role": "user", "content": question}]},
            {"configurable": {"thread_id": session}},
            stream_mode="messages",
        )
        async for chunk, _ in stream:
            show(chunk.content)

    async with http_client(args) as http, AsyncSqliteSaver.from_conn_string(str(database)) as saver:
        model = ChatOpenAI(
            model="scripted", base_url=args.url, api_key="unused", http_async_client=http
        )
        builder = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat")
        graph = builder.compile(checkpointer=saver)
        yield ask
