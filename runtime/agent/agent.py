"""Who answers: a model, its system prompt, its tools and its memory. Or a body of one's own."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from runtime.agent.body import TurnContext
from runtime.agent.mcp.server import McpServer
from runtime.agent.mcp.toolbox import McpTools, prefixes_of
from runtime.agent.output import TypedOutput, typed_output
from runtime.agent.tool import Tool
from runtime.errors import InvalidInputError
from runtime.memory.budget import TokenBudget
from runtime.memory.composer import PromptSettings
from runtime.memory.kinds import Memory, RollingSummary, check_memory
from runtime.memory.recall import Recall
from runtime.validation import check_count, mend_surrogates, takes_arguments
from runtime.values.fallback import Fallback, check_model, name_of
from runtime.values.keys import SessionKey, check_part
from runtime.values.limits import Limits
from runtime.values.model import Model

_DEFAULT_MEMORY = RollingSummary()


@dataclass(frozen=True, slots=True)
class Agent:
    """Holds no state of any turn, so one can serve every session."""

    model: Model | Fallback
    _: KW_ONLY
    system: str | None = None
    tools: Sequence[Tool | McpServer | Callable[..., Any]] = ()
    memory: Memory = _DEFAULT_MEMORY
    budget: TokenBudget | None = None
    recall: Recall | None = None
    max_tool_rounds: int = 10
    max_parallel_tools: int = 8
    output: Any = None
    _toolbox: Mapping[str, Tool] = field(init=False, repr=False, compare=False)
    _servers: tuple[McpServer, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_model(self.model)
        check_count("max_tool_rounds", self.max_tool_rounds or 0, 1)
        _check_settings(self)


# With slots, a frozen dataclass would not let the adapters, its subclasses, set attributes.
@dataclass(frozen=True)
class Handler:
    """Your own code as the body of every turn. It goes wherever an `Agent` does.

    The one exception is `Scope.complete`, which has no turn to give it. The settings that are not
    listed here are those of an `Agent`. docs/handlers.md has examples.

    Args:
        body: An async function of a `TurnContext`. The reply is the text that it wrote since its
            last tool call, or the value that it returns.
        tools: What `TurnContext.ask` offers and `TurnContext.run_tools` runs.
        name: Stands for the model's name in statistics and in the HTTP routes.
    """

    body: Callable[[TurnContext], Awaitable[Any]]
    _: KW_ONLY
    system: str | None = None
    tools: Sequence[Tool | McpServer | Callable[..., Any]] = ()
    memory: Memory = _DEFAULT_MEMORY
    budget: TokenBudget | None = None
    recall: Recall | None = None
    max_parallel_tools: int = 8
    output: Any = None
    name: str = "handler"
    _toolbox: Mapping[str, Tool] = field(init=False, repr=False, compare=False)
    _servers: tuple[McpServer, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if inspect.isasyncgenfunction(self.body) or not takes_arguments(self.body, 1):
            raise InvalidInputError(
                "body must be an async function of one argument, the TurnContext. "
                "It writes with turn.text(), and does not yield."
            )
        check_part("name", self.name)
        _check_settings(self)


AnyAgent = Agent | Handler


def _check_settings(agent: AnyAgent) -> None:
    check_memory(agent.memory, agent.budget)
    if agent.system is not None:
        if not isinstance(agent.system, str):
            raise InvalidInputError("system must be a str.")
        object.__setattr__(agent, "system", mend_surrogates(agent.system))
    if agent.recall is not None and not isinstance(agent.recall, Recall):
        raise InvalidInputError("recall must be a Recall, such as Recall(max_chars=6000).")
    typed_output(agent.output)
    check_count("max_parallel_tools", agent.max_parallel_tools or 0, 1)
    if not isinstance(agent.tools, list | tuple):
        raise InvalidInputError("tools must be a list of functions.")
    object.__setattr__(agent, "tools", tuple(agent.tools))
    servers = tuple(each for each in agent.tools if isinstance(each, McpServer))
    prefixes_of(servers)
    object.__setattr__(agent, "_servers", servers)
    functions = [each for each in agent.tools if not isinstance(each, McpServer)]
    object.__setattr__(agent, "_toolbox", _by_name(functions))


def _by_name(functions: Sequence[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    toolbox: dict[str, Tool] = {}
    for function in functions:
        tool = function if isinstance(function, Tool) else Tool(function)
        name = tool._spec.name
        if toolbox.setdefault(name, tool) is not tool:
            raise InvalidInputError(
                f"Two tools are named {name!r}. Rename one with Tool(function, name=...)."
            )
    return toolbox


async def with_mcp_tools(
    agent: AnyAgent, mcp: McpTools, key: SessionKey, *, insist: bool = False
) -> AnyAgent:
    """Return the agent as one run sees it, with the tools that its MCP servers have now."""
    if not agent._servers:
        return agent
    toolbox = await mcp.toolbox(agent._toolbox, agent._servers, key, insist)
    agent = copy.copy(agent)
    object.__setattr__(agent, "_toolbox", toolbox)
    return agent


def frame_of(
    agent: AnyAgent, instructions: str | None, limits: Limits, output: TypedOutput | None
) -> PromptSettings:
    return PromptSettings(
        agent.memory,
        agent.budget,
        (agent.system, instructions, output.instructions if output else None),
        tuple(tool._spec for tool in agent._toolbox.values()),
        agent.model.max_tokens if isinstance(agent, Agent) else None,
        name_of(agent.model) if isinstance(agent, Agent) else agent.name,
        limits,
        output.schema if output else None,
    )


def may_wait(agent: AnyAgent) -> bool:
    return (
        isinstance(agent, Handler)
        or any(tool._may_wait for tool in agent._toolbox.values())
        or any(server._may_wait for server in agent._servers)
    )


def has_summary_model(agent: AnyAgent) -> bool:
    return isinstance(agent.memory, RollingSummary) and agent.memory.model is not None


AgentFactory = Callable[[SessionKey], AnyAgent | Awaitable[AnyAgent]]


async def resolve_agent(source: AnyAgent | AgentFactory, key: SessionKey) -> AnyAgent:
    if isinstance(source, AnyAgent):
        return source
    made = source(key)
    agent = await made if inspect.isawaitable(made) else made
    if not isinstance(agent, AnyAgent):
        raise InvalidInputError(
            f"The factory must return an Agent or a Handler, not {type(agent).__name__}."
        )
    return agent
