"""A shallow copy of the user's graph, with the few parts swapped that a turn must see into.

All that this adapter uses of LangGraph's private names is in this file.
"""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableConfig, RunnableWithFallbacks
from langchain_core.runnables.config import ContextThreadPoolExecutor, run_in_executor
from langgraph._internal._runnable import RunnableCallable
from langgraph._internal._serde import build_serde_allowlist
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, EphemeralValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode

from runtime import InvalidInputError
from runtime.adapters.langgraph.tools import run_recorded

_Graph = CompiledStateGraph[Any, Any, Any, Any]

_THREADS_OF_A_TURN = 16
_threads: ContextVar[ContextThreadPoolExecutor] = ContextVar("runtime.langgraph.threads")


class HostedGraph:
    """`lasting` has the keys of the state that one turn leaves to the next."""

    def __init__(self, graph: _Graph, types: Collection[type]) -> None:
        if not isinstance(graph, CompiledStateGraph):
            raise InvalidInputError(
                f"Pass what create_agent() or StateGraph.compile() returns, "
                f"not {type(graph).__name__}."
            )
        if "messages" not in graph.builder.schemas[graph.builder.input_schema]:
            raise InvalidInputError("The graph's state and its input must have the key 'messages'.")
        self._classes: set[tuple[str, ...]] = {(each.__module__, each.__name__) for each in types}
        self._graph = self._copy_graph(graph)
        # Stored state may come from an import, so it must not be able to name any other callable.
        self.serde = JsonPlusSerializer(allowed_msgpack_modules=self._classes)
        channels = graph.builder.channels
        self.lasting = {k for k in channels if not isinstance(channels[k], EphemeralValue)}
        self.lasting -= {"messages", "structured_response"}

    async def run(
        self, saver: BaseCheckpointSaver[int], start: Any, config: RunnableConfig, context: Any
    ) -> None:
        graph = copy(self._graph)
        graph.checkpointer = saver
        _threads.set(threads := ContextThreadPoolExecutor(_THREADS_OF_A_TURN, "runtime-langgraph"))
        try:
            await graph.ainvoke(start, config, context=context, durability="sync")
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _copy_graph(self, graph: _Graph) -> _Graph:
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
            # LangGraph passes a breakpoint whenever it resumes, so a crash would count as consent.
            raise InvalidInputError(
                "A turn cannot wait at interrupt_before or interrupt_after. "
                "Call interrupt() in a node, or use HumanInTheLoopMiddleware."
            )
        builder = graph.builder
        self._classes |= build_serde_allowlist(
            schemas=list(builder.schemas), channels=builder.channels
        )
        graph = copy(graph)
        graph.checkpointer = None
        graph.channels = {key: _plain_channel(key, each) for key, each in graph.channels.items()}
        graph.nodes = {
            name: node.copy({"bound": self._copy_node(node.bound)})
            for name, node in graph.nodes.items()
        }
        return graph

    def _copy_node(self, node: Any) -> Any:
        match node:
            case CompiledStateGraph():
                return self._copy_graph(node)
            case RunnableBinding():
                return node.model_copy(update={"bound": self._copy_node(node.bound)})
            case RunnableWithFallbacks():
                return node.model_copy(update={"runnable": self._copy_node(node.runnable)})
            case ToolNode():
                # `awrap_tool_call` would do, but a node that has one handles more kinds of errors.
                tools: Any = copy(node)
                tools._arun_one = partial(run_recorded, node._arun_one)
                tools.afunc = tools._afunc
                return tools
            case RunnableCallable(afunc=partial() as call) if call.func is run_in_executor:
                node = copy(node)
                node.afunc = partial(_run_on_own_thread, call.args[1])
        return node


async def _run_on_own_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A sync node waits for slots on its thread, and the calls that hold them need the loop's."""
    return await run_in_executor(_threads.get(), function, *args, **kwargs)


def _plain_channel(key: str, channel: Any) -> Any:
    """These two are rebuilt from earlier checkpoints, and a turn keeps only its latest."""
    if isinstance(channel, TranscriptChannel):
        raise InvalidInputError(f"The state's {key!r} is a TranscriptChannel. Use add_messages.")
    if not isinstance(channel, DeltaChannel):
        return channel
    plain = BinaryOperatorAggregate(channel.typ, lambda old, new: channel.reducer(old, [new]))
    plain.key = key
    return plain
