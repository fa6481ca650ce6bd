"""The loop of one turn: ask the model, run the tools that it calls, and ask again."""

from collections.abc import Sequence
from typing import Protocol

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent
from runtime.agent.caller import Draft, ModelCaller
from runtime.agent.signatures import ToolContext
from runtime.agent.tool import error_result
from runtime.errors import ErrorKind, ModelError, SessionRuntimeError
from runtime.memory.composer import Composer
from runtime.values.messages import PromptMessage, ToolCall, Usage
from runtime.values.model import Completion


class Journal(Protocol):
    """The turn, as the loop sees it. Each step is handed back for the registry to commit."""

    @property
    def messages(self) -> Sequence[PromptMessage]:
        """The question, and the steps that have been committed."""

    def begin_reply(self) -> Draft: ...

    def spend(self, usage: Usage) -> None: ...

    async def commit(self, message: PromptMessage) -> None:
        """The write goes ahead even if this call is cancelled."""

    def context_for(self, call: ToolCall) -> ToolContext: ...


async def answer(
    agent: Agent, composer: Composer, caller: ModelCaller, turn: Journal
) -> Completion:
    """Return the reply that calls no tool. A stored call is never run, only a new one."""
    rounds = 0
    while True:
        completion = await _ask(agent, composer, caller, turn)
        turn.spend(completion.usage)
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
        await _run_round(agent, completion.message.tool_calls, caller, turn)


async def _ask(agent: Agent, composer: Composer, caller: ModelCaller, turn: Journal) -> Completion:
    draft = turn.begin_reply()
    while True:
        prompt = composer.compose(turn.messages)
        try:
            return await caller.ask(agent.model, prompt, draft)
        except ModelError as error:
            if error.kind is not ErrorKind.CONTEXT_LENGTH or draft.shown or not composer.shrink():
                raise


async def _run_round(
    agent: Agent, calls: Sequence[ToolCall], caller: ModelCaller, turn: Journal
) -> None:
    todo = iter(calls)
    failures: list[SessionRuntimeError] = []

    async def work() -> None:
        # After a failed commit no further call starts, but those that run may finish.
        while not failures and (call := next(todo, None)):
            await checkpoint_if_cancelled()
            if tool := agent._toolbox.get(call.name):
                result = await tool._run(call, turn.context_for(call), caller.resources.threads)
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
