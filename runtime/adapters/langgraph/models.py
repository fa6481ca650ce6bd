"""A callback handler that gives each of a graph's model calls a slot, and passes on its text.

LangChain calls it in three ways, and only the turn's own loop may touch the turn:

    `ainvoke`                       on that loop, which awaits the callback
    `invoke` in a sync node         on a thread, which hands the callback to the loop
    `invoke` in an async node       on a second loop while ours is blocked, so it gets no slot
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core import exceptions
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langgraph.constants import TAG_NOSTREAM

from runtime import ClosedError, ModelError, ModelSlot, RateLimit, TurnContext, Usage
from runtime.adapters.base import model_error
from runtime.adapters.langgraph.reply import ReplyText
from runtime.adapters.langgraph.tools import ToolCalls, is_inside_tool

logger = logging.getLogger("runtime")

# A loop that takes this long to answer a thread is taken to be waiting for that thread.
_BLOCKED_SECONDS = 10.0
_FINISH_REASONS = ("finish_reason", "stop_reason")
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")
_Callback = Callable[..., Coroutine[Any, Any, None]]


@dataclass
class _Call:
    model: str
    slot: ModelSlot
    thread: int | None
    has_streamed: bool = False


class Failure(NamedTuple):
    error: ModelError
    is_inside_tool: bool


class ModelCalls(BaseCallbackHandler):
    run_inline = True
    raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(
        self,
        turn: TurnContext,
        reply: ReplyText,
        tools: ToolCalls,
        stream_from: Collection[str] | None,
        rate_limit: RateLimit | None,
    ) -> None:
        self._turn = turn
        self._reply = reply
        self._tools = tools
        self._stream_from = stream_from
        self._rate_limit = rate_limit
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._calls: dict[UUID, _Call] = {}
        # One call at a time writes to the reply, or parallel branches would mix their words.
        self._writer: UUID | None = None
        self._answers: set[str | None] = set()
        self._failures: list[tuple[BaseException, Failure]] = []
        self._waiting: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._is_closed = True  # A thread cannot be cancelled, so its next callback raises.
            for task in self._waiting:
                task.cancel()
            while self._calls:  # These will report no end, and another run may need their slots.
                await self._release(next(iter(self._calls)), [], None)

    def failure_for(self, error: BaseException) -> Failure | None:
        return next((ours for theirs, ours in self._failures if theirs is error), None)

    # LangChain looks up a callback on the thread that makes the call, and awaits it if it is async.

    @property
    def on_chat_model_start(self) -> Any:
        return self._for_this_thread(self._start, waits=True)

    @property
    def on_llm_start(self) -> Any:
        return self._for_this_thread(self._start, waits=True)

    @property
    def on_llm_new_token(self) -> Any:
        return self._for_this_thread(self._token)

    @property
    def on_llm_end(self) -> Any:
        return self._for_this_thread(self._end)

    @property
    def on_llm_error(self) -> Any:
        return self._for_this_thread(self._error)

    # A model streams, even under `invoke`, if one of its handlers has these two methods.

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[Any]) -> Iterator[Any]:
        return output

    def _for_this_thread(self, callback: _Callback, waits: bool = False) -> Any:
        if threading.get_ident() == self._thread:
            return partial(self._on_loop, callback)
        return partial(self._from_thread, callback, waits)

    async def _on_loop(self, callback: _Callback, /, *args: Any, **kwargs: Any) -> None:
        if asyncio.get_running_loop() is self._loop:
            await callback(*args, **kwargs)
        elif callback == self._end:
            asyncio.run_coroutine_threadsafe(callback(*args, **kwargs), self._loop)

    def _from_thread(self, callback: _Callback, waits: bool, /, *args: Any, **kwargs: Any) -> None:
        if self._is_closed:
            raise ClosedError("The turn has ended.")
        if waits:
            self._loop.call_soon_threadsafe((has_answered := threading.Event()).set)
            if not has_answered.wait(_BLOCKED_SECONDS):
                logger.warning("A node blocks the event loop, so its model call takes no slot.")
                return
        work = callback(*args, thread=threading.get_ident(), **kwargs)
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        if waits:
            future.result()

    async def _start(
        self,
        serialized: Any,
        prompts: Sequence[Any],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        thread: int | None = None,
        **details: Any,
    ) -> None:
        if self._is_closed:
            raise ClosedError("The turn has ended.")
        if thread is not None and any(call.thread == thread for call in self._calls.values()):
            return  # One model wraps another, and a second slot could deadlock a full pool.
        metadata = metadata or {}
        model = str(metadata.get("ls_model_name") or "langgraph")
        task = asyncio.current_task()
        assert task is not None
        self._waiting.add(task)
        try:
            if isinstance(prompts[0], list):  # A node may have a tool loop of its own.
                await self._tools.catch_up(prompts[0], only=self._answers)
            slot = await self._turn.model_slot(model, rate_limit=self._rate_limit).__aenter__()
        finally:
            self._waiting.discard(task)
        self._calls[run_id] = _Call(model, slot, thread)
        if self._writer is None and self._is_for_readers(metadata, details):
            self._writer = run_id
            await self._reply.end_message()

    def _is_for_readers(self, metadata: dict[str, Any], details: dict[str, Any]) -> bool:
        if is_inside_tool() or TAG_NOSTREAM in (details.get("tags") or ()):
            return False
        if "ls_structured_output_format" in (details.get("options") or ()):
            return False
        path = metadata.get("langgraph_checkpoint_ns", "").split("|")
        nodes = [each.partition(":")[0] for each in path]
        if self._stream_from is None:
            return not nodes[-1].endswith(_HOOKS)  # Middleware writes summaries and verdicts.
        return any(node in self._stream_from for node in nodes)

    async def _token(self, token: Any, *, run_id: UUID, chunk: Any = None, **details: Any) -> None:
        if run_id == self._writer and not self._is_closed:
            self._calls[run_id].has_streamed = True
            self._reply.write(getattr(chunk, "message", None) or AIMessage(token))

    async def _end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        messages = _messages_of(response)
        self._answers |= {each.id for each in messages if each.id}
        call = self._calls.get(run_id)
        try:
            if call and run_id == self._writer and not (call.has_streamed or self._is_closed):
                for message in messages[:1]:
                    self._reply.write(message)
        finally:
            await self._release(run_id, messages, None)

    async def _error(
        self, error: BaseException, *, run_id: UUID, response: Any = None, **details: Any
    ) -> None:
        call = self._calls.get(run_id)
        if (ours := _to_model_error(call.model if call else "", error)) is not None:
            self._failures.append((error, Failure(ours, is_inside_tool())))
        # A stream that is cut short may have the usage of its start alone. The slot estimates it.
        messages = _messages_of(response) if response else []
        whole = [m for m in messages if any(map(m.response_metadata.get, _FINISH_REASONS))]
        await self._release(run_id, whole, ours)

    async def _release(
        self, run_id: UUID, messages: Sequence[BaseMessage], error: ModelError | None
    ) -> None:
        if run_id == self._writer:
            self._writer = None
        usage = _usage_of(messages)
        if (call := self._calls.pop(run_id, None)) is None:
            if usage is not None:
                self._turn.report_usage(usage, "langgraph")
            return
        try:
            if usage is not None:
                call.slot.report_usage(usage)
        finally:
            await call.slot.__aexit__(ModelError if error else None, error, None)


def _messages_of(response: LLMResult) -> list[BaseMessage]:
    generations = (each for group in response.generations for each in group)
    return [each.message for each in generations if isinstance(each, ChatGeneration)]


def _usage_of(messages: Sequence[BaseMessage]) -> Usage | None:
    """Each of a call's choices has the usage of the whole call."""
    for message in messages:
        if isinstance(message, AIMessage) and (used := message.usage_metadata):
            cached = used.get("input_token_details", {}).get("cache_read") or 0
            return Usage(used["input_tokens"], used["output_tokens"], cached)
    return None


def _to_model_error(model: str, error: BaseException) -> ModelError | None:
    status = getattr(error, "status_code", None)
    status = status if isinstance(status, int) else None
    if isinstance(error, exceptions.ContextOverflowError):
        message = f"The prompt is too long for the model {model}."
        return ModelError(message, kind="context_length", status=status)
    if isinstance(error, exceptions.ModelTimeoutError):
        return ModelError(f"The call to {model} timed out.", kind="timeout", status=status)
    if status is not None or isinstance(error, exceptions.ModelConnectionError):
        headers = getattr(getattr(error, "response", None), "headers", {})
        return model_error(model, status, headers.get("retry-after"))
    if isinstance(error, exceptions.ModelError):
        kind = "rate_limit" if isinstance(error, exceptions.ModelRateLimitError) else "incomplete"
        return ModelError(f"The call to {model} failed with {type(error).__name__}.", kind=kind)
    return None
