"""The built-in body of a turn: ask the model, run the tools that it calls, and ask again."""

from runtime.agent.agent import Agent
from runtime.agent.body import TurnContext
from runtime.errors import ErrorKind, ModelError


async def run_tool_loop(agent: Agent, turn: TurnContext) -> None:
    """Finish the round that an earlier run left open, and go on until a reply calls no tool."""
    while True:
        await turn.run_tools()
        calls = (await turn.ask(agent.model)).message.tool_calls
        if not calls:
            return
        if turn.rounds >= agent.max_tool_rounds:
            raise ModelError(
                f"The model still called tools after {agent.max_tool_rounds} rounds. "
                "Raise Agent.max_tool_rounds if the work needs more.",
                kind=ErrorKind.INCOMPLETE,
                retryable=False,
            )
        # Committed first, so that no crash can hide a side effect.
        await turn.begin_round(calls)
