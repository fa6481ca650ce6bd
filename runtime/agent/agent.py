"""Who answers: a model, its system prompt, its tools and its memory."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from runtime.agent.output import TypedOutput, typed_output
from runtime.agent.tool import Tool
from runtime.errors import InvalidInputError
from runtime.memory.budget import TokenBudget
from runtime.memory.composer import PromptSettings
from runtime.memory.kinds import Memory, RollingSummary, check_memory
from runtime.memory.recall import Recall
from runtime.validation import check_count, mend_surrogates
from runtime.values.fallback import Fallback, check_model, name_of
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits
from runtime.values.model import Model

_DEFAULT_MEMORY = RollingSummary()


@dataclass(frozen=True, slots=True)
class Agent:
    """Holds no state of any turn, so one can serve every session."""

    model: Model | Fallback
    _: KW_ONLY
    system: str | None = None
    tools: Sequence[Tool | Callable[..., Any]] = ()
    memory: Memory = _DEFAULT_MEMORY
    budget: TokenBudget | None = None
    recall: Recall | None = None
    max_tool_rounds: int = 10
    max_parallel_tools: int = 8
    output: Any = None
    _toolbox: Mapping[str, Tool] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_model(self.model)
        check_memory(self.memory, self.budget)
        if self.system is not None:
            if not isinstance(self.system, str):
                raise InvalidInputError("system must be a str.")
            object.__setattr__(self, "system", mend_surrogates(self.system))
        if self.recall is not None and not isinstance(self.recall, Recall):
            raise InvalidInputError("recall must be a Recall, such as Recall(max_chars=6000).")
        typed_output(self.output)
        check_count("max_tool_rounds", self.max_tool_rounds or 0, 1)
        check_count("max_parallel_tools", self.max_parallel_tools or 0, 1)
        if not isinstance(self.tools, list | tuple):
            raise InvalidInputError("tools must be a list of functions.")
        object.__setattr__(self, "tools", tuple(self.tools))
        object.__setattr__(self, "_toolbox", _by_name(self.tools))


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


def frame_of(
    agent: Agent, instructions: str | None, limits: Limits, output: TypedOutput | None
) -> PromptSettings:
    return PromptSettings(
        agent.memory,
        agent.budget,
        (agent.system, instructions, output.instructions if output else None),
        tuple(tool._spec for tool in agent._toolbox.values()),
        agent.model.max_tokens,
        name_of(agent.model),
        limits,
        output.schema if output else None,
    )


def may_wait(agent: Agent) -> bool:
    return any(tool._may_wait for tool in agent._toolbox.values())


def has_summary_model(agent: Agent) -> bool:
    return isinstance(agent.memory, RollingSummary) and agent.memory.model is not None


AgentFactory = Callable[[SessionKey], Agent | Awaitable[Agent]]


async def resolve_agent(source: Agent | AgentFactory, key: SessionKey) -> Agent:
    if isinstance(source, Agent):
        return source
    made = source(key)
    agent = await made if inspect.isawaitable(made) else made
    if not isinstance(agent, Agent):
        raise InvalidInputError(f"The factory must return an Agent, not {type(agent).__name__}.")
    return agent
