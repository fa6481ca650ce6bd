"""The built-in body of a turn: ask the model, run the tools that it calls, and ask again."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent, may_wait
from runtime.agent.body import DecisionRequest, TurnContext, TurnSuspended
from runtime.agent.signatures import ToolContext
from runtime.agent.tool import Tool, ToolResult, error_result
from runtime.errors import ErrorKind, ModelError, SessionRuntimeError
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.values.messages import PromptMessage
from runtime.values.model import Completion
from runtime.values.progress import CallState, OpenCall

logger = logging.getLogger("runtime")

NOT_STARTED = "This call was not run, because the tool could not be started. It had no effect."


async def run_tool_loop(agent: Agent, turn: TurnContext) -> Completion:
    """Finish the round that an earlier run left open. Return the reply that calls no tool."""
    rounds, _, calls = turn.progress
    while True:
        if calls:
            await _run_round(agent, calls, turn)
        completion = await turn.ask(agent.model)
        if not completion.message.tool_calls:
            return completion
        rounds += 1
        if rounds > agent.max_tool_rounds:
            raise ModelError(
                f"The model still called tools after {agent.max_tool_rounds} rounds. "
                "Raise Agent.max_tool_rounds if the work needs more.",
                kind=ErrorKind.INCOMPLETE,
                retryable=False,
            )
        message = _with_distinct_ids(completion.message) if may_wait(agent) else completion.message
        # Committed first, so that no crash can hide a side effect.
        await turn.commit(message)
        calls = [OpenCall(*each) for each in enumerate(message.tool_calls)]


def _with_distinct_ids(message: PromptMessage) -> PromptMessage:
    """A result names its call by id, so a denial would otherwise settle its approved twin too."""
    calls = message.tool_calls
    if len({call.id for call in calls}) == len(calls):
        return message
    renamed = (replace(call, id=f"{call.id}_{index}") for index, call in enumerate(calls))
    return replace(message, tool_calls=tuple(renamed))


async def _run_round(agent: Agent, calls: Sequence[OpenCall], turn: TurnContext) -> None:
    todo = iter(calls)
    requests: list[DecisionRequest] = []
    stops: list[Exception] = []

    async def work() -> None:
        # After a failed commit or a hand-over no further call starts, but running ones may finish.
        while not stops and (call := next(todo, None)):
            await checkpoint_if_cancelled()
            try:
                if request := await _handle_call(agent, call, turn):
                    requests.append(request)
            except (SessionRuntimeError, TurnSuspended) as stop:
                stops.append(stop)

    async with anyio.create_task_group() as tasks:
        for _ in range(min(agent.max_parallel_tools, len(calls))):
            tasks.start_soon(work)
    if stops:
        raise stops[0]
    if requests:
        await turn.wait_for(sorted(requests, key=lambda request: request.call.place))


async def _handle_call(
    agent: Agent, open_call: OpenCall, turn: TurnContext
) -> DecisionRequest | None:
    """Run the call if that is safe, and commit its result. Or return what it must wait for."""
    _, call, state = open_call
    tool = agent._toolbox.get(call.name)
    repeatable = tool is not None and tool._repeatable
    if state is CallState.UNKNOWN and not (tool and repeatable and not tool._may_wait):
        return None  # The prompt says that its outcome is unknown.
    if state is CallState.STARTED and not repeatable:
        result = error_result(call, UNKNOWN_OUTCOME)
    elif tool is None:
        known = ", ".join(agent._toolbox) or "none"
        result = error_result(call, f"There is no such tool. The tools are: {known}.")
    else:
        context = ToolContext(turn.key, turn.number, call.id, turn.context)
        is_new = state is CallState.NOT_STARTED
        if is_new and (request := await tool._request_for(open_call, context)):
            return request
        if ran := await _run_call(tool, open_call, context, turn):
            await turn.commit(*ran)
            return None
        may_have_run = state in (CallState.STARTED, CallState.UNKNOWN)
        result = error_result(call, UNKNOWN_OUTCOME if may_have_run else NOT_STARTED)
    await turn.commit(result)
    return None


async def _run_call(
    tool: Tool, open_call: OpenCall, context: ToolContext, turn: TurnContext
) -> ToolResult | None:
    """Record the call's start and run it. Return None if a sync tool got no thread."""
    if tool._is_async:
        await turn.start_call(open_call)
        return await tool._run(open_call.call, context)
    with turn.threads.reserve(turn.key) as thread:
        # The start is recorded after the wait, so that a later attempt can run a call that waited.
        if not await thread.wait(tool._timeout):
            logger.warning("The tool %s got no thread in %r", open_call.call.name, turn.key)
            return None
        await turn.start_call(open_call)
        return await tool._run(open_call.call, context, thread)
