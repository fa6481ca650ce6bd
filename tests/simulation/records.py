"""What a run leaves for the checker. All of it can be pickled, and none of it is a handle.

Every text is made of words such as `<chat-1:q7>`, each written once. A caller's word names its
session. A model's or a tool's names the session's id, which tells a deleted session from its
namesake. Times come from any one clock that all processes share.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.values.messages import Message, TurnStatus
from runtime.values.model import Prompt

_WORD = re.compile(r"<[\w-]+:[\w.]+>")


def word(owner, label):
    return f"<{owner}:{label}>"


def words(text):
    return _WORD.findall(text)


def owner_of(word):
    return word[1 : word.index(":")]


class Seen(NamedTuple):
    """A prompt that reached a model."""

    session_id: str
    prompt: Prompt
    # None for a request for a summary.
    question: str | None
    # The agent's memory forgets nothing, so the prompt must hold or quote every earlier turn.
    whole: bool = False


class Ack(NamedTuple):
    """A caller heard that `text` is stored, or how a turn ended, or both."""

    session: str
    # For a request that was repeated, the time of its first try.
    began: float
    ended: float
    text: str | None = None
    turn: int | None = None
    # Only `COMPLETED` and `CANCELLED` are final.
    status: TurnStatus | None = None
    reply: str | None = None


class Deletion(NamedTuple):
    session: str
    began: float
    # Infinity if the caller never heard the outcome.
    ended: float


class ToolRun(NamedTuple):
    """A tool started. A model asks for a `job` again only if its prompt does not show it."""

    call_id: str
    job: str


@dataclass
class Records:
    prompts: list[Seen] = field(default_factory=list)
    acks: list[Ack] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    tool_runs: list[ToolRun] = field(default_factory=list)
    # Questions that a model refused for their content.
    refused: list[str] = field(default_factory=list)
    # Questions that were appended and then asked. A turn in between makes that two messages.
    saved: list[str] = field(default_factory=list)
    # Questions whose callers were told that nothing was stored.
    rejected: list[str] = field(default_factory=list)
    # Read once all is quiet, before any runtime closes.
    histories: dict[str, list[Message]] = field(default_factory=dict)
    # Callers, turns, slots and calls that were still there, in words.
    leftovers: list[str] = field(default_factory=list)
