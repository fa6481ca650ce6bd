"""The built-in body of a turn: ask the model, run the tools that it calls, and ask again."""

from collections.abc import Sequence

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent
from runtime.agent.body import TurnContext
from runtime.agent.signatures import ToolContext
from runtime.agent.tool import error_result
from runtime.errors import ErrorKind, ModelError, SessionRuntimeError
from runtime.values.messages import ToolCall
from runtime.values.model import Completion


async def run_tool_loop(agent: Agent, turn: TurnContext) -> Completion:
    """Return the reply that calls no tool. A call that an earlier attempt stored is never run."""
    rounds = 0
    while True:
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
        # Committed first, so that no crash can hide a side effect.
        await turn.commit(completion.message)
        await _run_round(agent, completion.message.tool_calls, turn)


async def _run_round(agent: Agent, calls: Sequence[ToolCall], turn: TurnContext) -> None:
    todo = iter(calls)
    failures: list[SessionRuntimeError] = []

    async def work() -> None:
        # After a failed commit no further call starts, but those that run may finish.
        while not failures and (call := next(todo, None)):
            await checkpoint_if_cancelled()
            if tool := agent._toolbox.get(call.name):
                context = ToolContext(turn.key, turn.number, call.id, turn.context)
                result = await tool._run(call, context, turn.threads)
            else:
                known = ", ".join(agent._toolbox) or "none"
                result = error_result(call, f"There is no such tool. The tools are: {known}.")
            try:
                await turn.commit(result)
            except SessionRuntimeError as error:
                failures.append(error)

    async with anyio.create_task_group() as tasks:
        for _ in range(min(agent.max_parallel_tools, len(calls))):
            tasks.start_soon(work)
    if failures:
        raise failures[0]
