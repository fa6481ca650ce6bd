"""A graph's tool calls as a turn's rounds.

A round begins when the first call of a message reaches a `ToolNode`, since a node before that may
still edit the calls. A turn has one open round, so a parallel branch waits until no call runs. It
then closes the round, and a call that was left out of it begins another when it arrives.

LangGraph runs a whole node again after a crash or an interrupt. So what each call returned is kept
with its result, as a message or a `Command`, and is given back in place of a second run.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.messages import ToolCall as Call
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command
from pydantic_core import to_json

from runtime import TurnContext
from runtime.adapters.base import TOOL_FAILED
from runtime.adapters.langgraph.codec import Codec
from runtime.adapters.langgraph.messages import messages_in, to_tool_message
from runtime.adapters.langgraph.reply import ReplyText
from runtime.model import ToolCall

_ROUND, _OUTPUT = "langgraph_round", "langgraph_output"
_NOT_RUN = "This call was not run."
_PAUSED = "This call stopped to wait for a person."

# It is None inside a tool, since all that a tool does is part of its own call.
_recorder: ContextVar["ToolCalls | None"] = ContextVar("runtime.langgraph.tools", default=None)


def is_inside_tool() -> bool:
    return _recorder.get() is None


async def run_recorded(
    run: Callable[..., Awaitable[Any]], call: Call, kind: str, runtime: ToolRuntime[Any, Any]
) -> Any:
    """Stand in for the method with which a `ToolNode` runs one call, with its middleware."""
    if (recorder := _recorder.get()) is None:
        return await run(call, kind, runtime)
    token = _recorder.set(None)
    try:
        return await recorder.run(call, runtime, lambda: run(call, kind, runtime))
    finally:
        _recorder.reset(token)


class ToolCalls:
    """A call is named by its `source`, which is the id of its message, and by its own id."""

    def __init__(
        self, turn: TurnContext, codec: Codec, reply: ReplyText, repeatable: Collection[str]
    ) -> None:
        self._turn = turn
        self._codec = codec
        self._reply = reply
        self._repeatable = repeatable
        rounds = turn.kept(_ROUND)
        self._recorded = {(source, each) for source, ids in rounds for each in ids}
        source, ids = rounds[-1] if rounds else ("", [])
        self._source: str = source
        self.knows_latest_round = ids == [call.id for call in turn.calls]
        self._outputs = {(source, each): output for source, each, output in turn.kept(_OUTPUT)}
        self._lock = asyncio.Lock()
        self._running: dict[asyncio.Future[None], str] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        # For the calls of the round that this run started and that gave nothing: what became of it.
        self._stopped: dict[str, str] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recorder.set(self)
        try:
            yield
        finally:
            _recorder.reset(token)
            for task in self._tasks:  # A `ToolNode` leaves a call running when its sibling raises.
                task.cancel()

    async def wait_until_idle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def run(
        self, call: Call, runtime: ToolRuntime[Any, Any], execute: Callable[[], Awaitable[Any]]
    ) -> Any:
        task, done = asyncio.current_task(), asyncio.get_running_loop().create_future()
        assert task is not None
        self._tasks.add(task)
        call_id, messages = call["id"] or "", messages_in(runtime.state)
        try:
            if (stored := await self._start(call, messages, runtime, done)) is not None:
                return stored
            try:
                output = await execute()
            except BaseException as error:
                is_paused = isinstance(error, GraphInterrupt)
                self._stopped[call_id] = _PAUSED if is_paused else TOOL_FAILED
                if isinstance(error, Exception) and not is_paused:
                    await self._close(call_id)
                raise
            await self._finish(call_id, output)
            return output
        finally:
            self._tasks.discard(task)
            self._running.pop(done, None)
            done.set_result(None)

    async def _start(
        self,
        call: Call,
        messages: Sequence[BaseMessage],
        runtime: ToolRuntime[Any, Any],
        done: asyncio.Future[None],
    ) -> Any:
        """Record the call's start and return None, or return what stands in for running it."""
        turn, call_id = self._turn, call["id"] or ""
        at = position_of(call_id, messages)
        if at is not None and call_id in _results_after(messages, at):
            at = None  # The graph means to run it a second time.
        task = runtime.config["configurable"]["checkpoint_ns"]
        source = task if at is None else source_of(messages, at)
        if at is not None and (twin := _twins_before(call, messages[at])):
            source, at = f"{source}#{twin}", None
        while True:
            async with self._lock:
                if source == self._source and call_id in self._stopped:
                    await self._close(call_id)  # Its node is being retried.
                if (source, call_id) in self._outputs:
                    return self._codec.load(self._outputs[source, call_id])
                if not self._is_open(source, call_id) and not self._running:
                    await self.close_round()
                    if at is None:
                        await self.begin(source, [to_call(call)])
                    else:
                        await self.begin_for(messages, at)
                if self._is_open(source, call_id) and call_id not in self._running.values():
                    self._running[done] = call_id
                    break
            await asyncio.wait(list(self._running))
        result = await turn.start_call(call_id, repeatable=call["name"] in self._repeatable)
        if result is not None:
            self._keep_output(call_id, output := to_tool_message(result, call["name"]))
            return output
        return None

    def _is_open(self, source: str, call_id: str) -> bool:
        return source == self._source and any(
            call.id == call_id and call.state != "finished" for call in self._turn.calls
        )

    async def _finish(self, call_id: str, output: Any) -> None:
        self._keep_output(call_id, output)
        result = next((m for m in _results_in(output) if m.tool_call_id == call_id), None)
        text, is_error = (str(result.text), result.status == "error") if result else ("", False)
        await self._turn.finish_call(call_id, text, is_error=is_error)

    def _keep_output(self, call_id: str, output: Any) -> None:
        stored = self._outputs[self._source, call_id] = self._codec.dump(output, "A tool's result")
        self._codec.keep(_OUTPUT, [self._source, call_id, stored])

    async def _close(self, call_id: str) -> None:
        """Give a result to a call that has none. If it may have run, it will not run again."""
        turn = self._turn
        call = next(each for each in turn.calls if each.id == call_id)
        text = self._stopped.pop(call_id, None)
        if text is None:
            text = TOOL_FAILED if call.state in ("started", "unknown") else _NOT_RUN
        if text == TOOL_FAILED and call.name not in self._repeatable:
            failure = ToolMessage(text, tool_call_id=call_id, name=call.name, status="error")
            self._keep_output(call_id, failure)
        await turn.finish_call(call_id, text, is_error=text != _PAUSED)

    async def close_round(self) -> None:
        for call in self._turn.calls:
            if call.state != "finished":
                await self._close(call.id)

    def take_decision(self, call_id: str) -> None:
        """Make a denial or an answer the call's output, in case it still reaches a `ToolNode`."""
        call = next(each for each in self._turn.calls if each.id == call_id)
        if call.result is not None:
            self._keep_output(call_id, to_tool_message(call.result, call.name))

    def can_wait(self, source: str, call_ids: Collection[str]) -> bool:
        """Whether these calls are open in the latest round, and no other is half done."""
        calls = self._turn.calls
        ready = {call.id for call in calls if call.state not in ("finished", "unknown")}
        return source == self._source and self._stopped.keys() <= set(call_ids) <= ready

    async def begin(self, source: str, calls: Sequence[ToolCall], text: str = "") -> None:
        self._source = source
        self._recorded |= {(source, call.id) for call in calls}
        self._turn.keep(_ROUND, [source, [call.id for call in calls]])
        self._reply.before_round(text)
        await self._turn.begin_round(calls)

    async def begin_for(self, messages: Sequence[BaseMessage], at: int) -> None:
        """Begin a round with a message's calls, and finish those that the graph has answered."""
        message, source = messages[at], source_of(messages, at)
        assert isinstance(message, AIMessage)
        results = _results_after(messages, at)
        calls = {
            call.id: call
            for call in (to_call(c) for c in message.tool_calls if not _twins_before(c, message))
            if (source, call.id) not in self._outputs
            and not (call.id in results and (source, call.id) in self._recorded)
        }
        await self.begin(source, list(calls.values()), str(message.text))
        await self._finish_answered(results)

    async def _finish_answered(self, results: dict[str, ToolMessage]) -> None:
        for call in self._turn.calls:
            if call.state != "finished" and (result := results.get(call.id)) is not None:
                self._stopped.pop(call.id, None)
                is_error = result.status == "error"
                await self._turn.finish_call(call.id, str(result.text), is_error=is_error)

    def take_as_recorded(self, messages: Sequence[BaseMessage]) -> None:
        for at, message in enumerate(messages):
            if isinstance(message, AIMessage) and message.tool_calls:
                ids = [call["id"] or "" for call in message.tool_calls]
                self._recorded |= {(source_of(messages, at), each) for each in ids}
                self._turn.keep(_ROUND, [source_of(messages, at), ids])

    async def catch_up(
        self, messages: Sequence[BaseMessage], only: Collection[str | None] | None = None
    ) -> None:
        """Record the calls that were answered outside a `ToolNode`, such as by the user's own node.

        `only` has the ids of the messages to look at.
        """
        if is_inside_tool():
            return
        async with self._lock:
            for at, message in enumerate(messages):
                if self._running:
                    return  # A later step catches up.
                if not (isinstance(message, AIMessage) and message.tool_calls):
                    continue
                is_left_out = only is not None and message.id not in only
                if is_left_out or message.id in self._codec.given_by_id:
                    continue
                source, results = source_of(messages, at), _results_after(messages, at)
                if source == self._source:
                    await self._finish_answered(results)
                ids = {call["id"] or "" for call in message.tool_calls}
                is_new = any((source, each) not in self._recorded for each in ids)
                if is_new and ids <= results.keys():
                    await self.close_round()
                    await self.begin_for(messages, at)


def position_of(call_id: str, messages: Sequence[BaseMessage]) -> int | None:
    """Return the place of the latest message that makes this call."""
    for at in reversed(range(len(messages))):
        message = messages[at]
        if isinstance(message, AIMessage) and any(c["id"] == call_id for c in message.tool_calls):
            return at
    return None


def source_of(messages: Sequence[BaseMessage], at: int) -> str:
    """A message with no id is named by its distance from the last that has one."""
    last = next((each for each in range(at, -1, -1) if messages[each].id), 0)
    return f"{messages[last].id}+{at - last}" if last != at else str(messages[at].id)


def to_call(call: Call) -> ToolCall:
    return ToolCall(call["id"] or "", call["name"], to_json(call["args"], fallback=str).decode())


def _twins_before(call: Call, message: BaseMessage) -> int:
    """A model may give one id to different calls. Each but the first gets a round of its own."""
    assert isinstance(message, AIMessage)
    twins = [
        (each["name"], each["args"]) for each in message.tool_calls if each["id"] == call["id"]
    ]
    return twins.index(own) if (own := (call["name"], call["args"])) in twins else 0


def _results_after(messages: Sequence[BaseMessage], at: int) -> dict[str, ToolMessage]:
    results = {}
    for message in messages[at + 1 :]:
        if isinstance(message, AIMessage):
            break
        if isinstance(message, ToolMessage):
            results[message.tool_call_id] = message
    return results


def _results_in(output: Any) -> Iterator[ToolMessage]:
    for item in output if isinstance(output, list) else [output]:
        messages = messages_in(item.update) if isinstance(item, Command) else [item]
        yield from (each for each in reversed(messages) if isinstance(each, ToolMessage))
