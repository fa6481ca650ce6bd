"""One run of a compiled graph for each run of a turn.

A turn is a thread of its own, which starts from the window's messages and the state that the turn
before it left. So an edit or a fork needs nothing from LangGraph. Four parts join the run to it:

    checkpoints.py   a checkpointer, from which a later attempt goes on
    models.py        a callback handler, for slots, text and usage
    tools.py         the record of tool calls
    interrupts.py    waits, and the values that resume the graph
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import Any, Literal, Unpack

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

from runtime import InvalidInputError, SessionRuntimeError, TurnContext
from runtime.adapters.base import Adapter, AdapterOptions, has_cut_a_call_short
from runtime.adapters.langgraph.checkpoints import TurnSaver
from runtime.adapters.langgraph.codec import Codec
from runtime.adapters.langgraph.graph import HostedGraph
from runtime.adapters.langgraph.interrupts import Interrupts
from runtime.adapters.langgraph.messages import from_transcript, given_to, keep_new, messages_in
from runtime.adapters.langgraph.models import ModelCalls
from runtime.adapters.langgraph.reply import ReplyText
from runtime.adapters.langgraph.tools import ToolCalls

_STATE = "langgraph_state"
_RUN_AGAIN = object()


class LangGraph(Adapter):
    """Runs a compiled LangGraph graph as the body of each turn. docs/langgraph.md has examples.

    The turn's `context` is the graph's `runtime.context`.

    Args:
        graph: A `create_agent` agent, or any compiled `StateGraph` whose state has `messages`. It
            is not changed, and its own checkpointer is not used.
        stream_from: The nodes whose models write to the reply as they go. By default all do.
        interrupts: What a plain `interrupt()` waits for. It returns the "answer", or whether the
            "approval" was given.
        types: The classes that the state holds and that its schema does not name.
        options: `repeatable`, `approval`, `rate_limit`, and the settings of a `Handler`.
    """

    def __init__(
        self,
        graph: CompiledStateGraph[Any, Any, Any, Any],
        *,
        stream_from: Collection[str] | None = None,
        interrupts: Literal["answer", "approval"] = "answer",
        types: Collection[type] = (),
        **options: Unpack[AdapterOptions],
    ) -> None:
        if interrupts not in ("answer", "approval"):
            raise InvalidInputError('interrupts must be "answer" or "approval".')
        if isinstance(stream_from, str) or not all(isinstance(n, str) for n in stream_from or ()):
            raise InvalidInputError("stream_from must be a list of the names of nodes.")
        if isinstance(types, type) or not all(isinstance(each, type) for each in types):
            raise InvalidInputError("types must be a list of classes.")
        self._graph = HostedGraph(graph, types)
        self._stream_from = None if stream_from is None else frozenset(stream_from)
        self._asks_for_approval = interrupts == "approval"
        options.setdefault("name", graph.get_name())
        super().__init__(**options)

    async def _run(self, turn: TurnContext) -> Any:
        var_child_runnable_config.set(None)  # The sender may be a node of some other graph.
        while (reply := await self._run_graph(turn)) is _RUN_AGAIN:
            pass
        return reply

    async def _run_graph(self, turn: TurnContext) -> Any:
        """Return the reply, or `_RUN_AGAIN` if a model's refusal has shortened the history."""
        given = await given_to(turn, self._graph.serde)
        codec = Codec(turn, self._graph.serde, given)
        reply = ReplyText(turn)
        tools = ToolCalls(turn, codec, reply, self._repeatable)
        saver = TurnSaver(turn, codec, tools.catch_up)
        models = ModelCalls(turn, reply, tools, self._stream_from, self._rate_limit)
        interrupts = Interrupts(turn, tools, self._asks_for_approval)

        start: dict[str, Any] | Command[Any] | None
        if tools.knows_latest_round and saver.restore():
            answers = await interrupts.answers(saver.pending_interrupts())
            start = Command(resume=answers) if answers else None
        else:
            # Any steps so far are another agent's, or were taken while no state could be stored.
            await tools.close_round()
            steps = await from_transcript(turn, turn.turns[-1], start=1) if turn.calls else []
            tools.take_as_recorded(steps)
            saver.begin(await self._state_before(turn, codec))
            start = {"messages": [*(each.model_copy(deep=True) for each in given), *steps]}

        thread = json.dumps(astuple(turn.key), ensure_ascii=False)
        config: RunnableConfig = {"callbacks": [models], "configurable": {"thread_id": thread}}
        try:
            async with models.listening():
                with tools.recording():
                    await self._graph.run(saver, start, config, turn.context)
                    await tools.wait_until_idle()
        except Exception as error:
            with suppress(SessionRuntimeError):
                await saver.flush()  # A retry then skips the nodes that finished.
            if (failure := models.failure_for(error)) is None:
                raise
            # The error of a tool's own model says nothing about the session's history.
            may_heal = not (failure.is_inside_tool or has_cut_a_call_short(turn))
            if may_heal and turn.shorten_history(failure.error):
                return _RUN_AGAIN
            raise failure.error from error

        if raised := saver.keep_interrupts():
            await self._wait_for(turn, *await interrupts.ask(raised, saver.latest_messages()))
        await tools.close_round()
        values = saver.values()
        new = keep_new(turn, codec, messages_in(values))
        if self._graph.lasting:
            keys = sorted(self._graph.lasting & values.keys())
            turn.keep(_STATE, {k: codec.dump_whole(values[k], f"The state's {k!r}") for k in keys})
        return _reply_of(values.get("structured_response"), new, reply, turn)

    async def _state_before(self, turn: TurnContext, codec: Codec) -> dict[str, Any]:
        found = await turn.find_kept(_STATE) if self._graph.lasting else []
        state = found[-1] if found else {}
        return {key: codec.load_whole(state[key]) for key in self._graph.lasting & state.keys()}


def _reply_of(
    structured: Any, new: Sequence[BaseMessage], reply: ReplyText, turn: TurnContext
) -> Any:
    """Return None if readers have the reply. A later node may have changed or replaced it."""
    said = (each.text for each in reversed(new) if isinstance(each, AIMessage | ToolMessage))
    text = str(next(said, ""))
    if structured is not None and (turn.output is not None or not text or text != reply.draft):
        return structured
    return None if not text or text == reply.draft else text
