"""Who answers: a model, its system prompt and its memory."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass

from runtime.memory.budget import TokenBudget
from runtime.memory.composer import Frame
from runtime.memory.window import Memory, RollingSummary, check_memory
from runtime.values.errors import InvalidInputError
from runtime.values.keys import SessionKey
from runtime.values.model import Model, check_model
from runtime.values.text import mend_surrogates

_DEFAULT_MEMORY = RollingSummary()


@dataclass(frozen=True, slots=True)
class Agent:
    """Holds no state of any turn, so one can serve every session."""

    model: Model
    _: KW_ONLY
    system: str | None = None
    memory: Memory = _DEFAULT_MEMORY
    budget: TokenBudget | None = None

    def __post_init__(self) -> None:
        check_model(self.model)
        check_memory(self.memory, self.budget)
        if self.system is not None:
            if not isinstance(self.system, str):
                raise InvalidInputError("system must be a str.")
            object.__setattr__(self, "system", mend_surrogates(self.system))


def frame_of(agent: Agent, instructions: str | None) -> Frame:
    system = (agent.system, instructions)
    return Frame(agent.memory, agent.budget, system, (), agent.model.max_tokens)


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
