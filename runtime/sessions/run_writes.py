"""A run's writes, with what their subscribers need to know and storage does not keep."""

from dataclasses import dataclass, field

from runtime.agent.agent import AnyAgent
from runtime.storage.memory_writes import MoveCut
from runtime.storage.writes import End
from runtime.values.messages import PromptMessage
from runtime.values.records import Kept


@dataclass(frozen=True, slots=True, kw_only=True)
class RunMovedCut(MoveCut):
    """The summarizer hears from this that there is more to summarize."""

    agent: AnyAgent = field(repr=False, compare=False)
    # Whether the caller passed `agent=`, so that asking the runtime would give another.
    is_own_agent: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class RunEnded(End):
    """The cache takes the turn's messages from this, and the indexer its agent."""

    # None if the run stopped before it had one.
    agent: AnyAgent | None = field(repr=False, compare=False)
    # The messages before `message`, or None if the run cannot be sure what was stored.
    transcript: tuple[PromptMessage, ...] | None
    # All the turn's private state, of which `state` is the last part.
    kept: Kept = field(default=(), repr=False)
