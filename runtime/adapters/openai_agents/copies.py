"""Shallow copies of the user's agents, which are joined to one run. The originals never change."""

from collections.abc import Awaitable, Callable, Iterator
from copy import copy
from typing import Any

import agents
from agents import (
    Agent,
    AgentOutputSchema,
    FunctionTool,
    Handoff,
    Model,
    RunContextWrapper,
    ToolInputGuardrail,
    UserError,
)

from runtime import InvalidInputError

# These run in this process, and have no guardrails through which to give back a stored result.
_UNRECORDABLE = (agents.ApplyPatchTool, agents.ComputerTool, agents.CustomTool)


def reachable_from(agent: Agent[Any], seen: set[int] | None = None) -> Iterator[Agent[Any]]:
    """Give `agent`, and each agent that its handoffs are known to lead to."""
    seen = set() if seen is None else seen
    seen.add(id(agent))
    yield agent
    for each in agent.handoffs:
        target = each._agent_ref and each._agent_ref() if isinstance(each, Handoff) else each
        if isinstance(target, Agent) and id(target) not in seen:
            yield from reachable_from(target, seen)


def check_recordable(tool: agents.Tool) -> None:
    if isinstance(tool, _UNRECORDABLE) or getattr(tool, "executor", None):
        raise InvalidInputError(
            f"The calls of a {type(tool).__name__} cannot be recorded, so they could run twice. "
            "Make it a function tool, or give it to an agent that is used as a tool."
        )


class AgentCopies:
    """Copies each agent when the run first reaches it.

    Args:
        wrap_model: Gives the model to use in place of an agent's own.
        guardrail: Goes before each tool's own input guardrails.
        on_handoff: Is given the tool name and the result of a handoff that took place.
        output: The type of the turn's reply, or None to leave each agent its own.
    """

    def __init__(
        self,
        wrap_model: Callable[[Model], Model],
        guardrail: ToolInputGuardrail[Any],
        on_handoff: Callable[[str, str], Awaitable[None]],
        output: Any,
    ) -> None:
        self._wrap_model = wrap_model
        self._guardrail = guardrail
        self._on_handoff = on_handoff
        self._output = output
        # By the id of the original, which the copy's `get_all_tools` keeps alive.
        self._copies: dict[int, Agent[Any]] = {}

    def __contains__(self, agent: object) -> bool:
        return any(agent is each for each in self._copies.values())

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)]

        # The tools of MCP servers are known only here.
        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[agents.Tool]:
            return [self._copy_tool(tool) for tool in await agent.get_all_tools(run_context)]

        # A model's name is left for the provider, since the SDK chooses default settings by it.
        model = self._wrap_model(agent.model) if isinstance(agent.model, Model) else agent.model
        joined = self._copies[id(agent)] = copy(agent)
        vars(joined).update(
            model=model,
            handoffs=[self._copy_handoff(each) for each in agent.handoffs],
            get_all_tools=get_all_tools,
        )
        if self._output not in (None, agent.output_type):
            joined.output_type = _schema_of(self._output)
        return joined

    def _copy_handoff(self, target: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        handoff = copy(target) if isinstance(target, Handoff) else agents.handoff(target)
        invoke = handoff.on_invoke_handoff

        async def on_invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            agent = self.of(await invoke(context, arguments))
            # An input filter may remove this result from the run's items.
            await self._on_handoff(handoff.tool_name, handoff.get_transfer_message(agent))
            return agent

        handoff.on_invoke_handoff = on_invoke_handoff
        return handoff

    def _copy_tool(self, tool: agents.Tool) -> agents.Tool:
        check_recordable(tool)
        if isinstance(tool, FunctionTool):
            tool = copy(tool)
            tool.tool_input_guardrails = [self._guardrail, *(tool.tool_input_guardrails or ())]
        return tool


def _schema_of(kind: Any) -> AgentOutputSchema:
    try:
        return AgentOutputSchema(kind)
    except UserError:  # A turn's output can be a type that has no strict schema, such as a dict.
        return AgentOutputSchema(kind, strict_json_schema=False)
