"""Who answers: a model, its system prompt and its memory."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field

from runtime.memory.window import SlidingWindow
from runtime.values.errors import InvalidInputError
from runtime.values.keys import SessionKey
from runtime.values.model import Model
from runtime.values.text import mend_surrogates


@dataclass(frozen=True, slots=True)
class Agent:
    """Holds no state of any turn, so one can serve every session."""

    model: Model
    _: KW_ONLY
    system: str | None = None
    memory: SlidingWindow = field(default_factory=SlidingWindow)

    def __post_init__(self) -> None:
        if not (hasattr(self.model, "render") and hasattr(self.model, "run")):
            raise InvalidInputError("An Agent needs a model object, such as OpenAIChat('name').")
        if not isinstance(self.memory, SlidingWindow):
            raise InvalidInputError("memory must be a SlidingWindow.")
        if self.system is not None:
            if not isinstance(self.system, str):
                raise InvalidInputError("system must be a str.")
            object.__setattr__(self, "system", mend_surrogates(self.system))


AgentFactory = Callable[[SessionKey], Agent | Awaitable[Agent]]


async def resolve_agent(source: Agent | AgentFactory, key: SessionKey) -> Agent:
    if isinstance(source, Agent):
        return source
    made = source(key)
    agent = await made if inspect.isawaitable(made) else made
    if not isinstance(agent, Agent):
        raise InvalidInputError(f"The factory must return an Agent, not {type(agent).__name__}.")
    return agent
