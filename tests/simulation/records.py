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
from runtime.values.records import MessageRecord, NoteRecord, TurnRecord

_WORD = re.compile(r"<[\w-]+:[\w.]+>")

# The tools. Only `LOOK` is repeatable, `PAY` needs approval, and the client runs `PICK`.
WORK, LOOK, PAY, PICK = "work", "look", "pay", "pick"
INSTRUCTIONS = "Mind the context."


def word(owner, label):
    return f"<{owner}:{label}>"


def words(text):
    return _WORD.findall(text)


def owner_of(word):
    return word[1 : word.index(":")]


def label_of(word):
    """A job has the label of the question that it is for."""
    return word[word.index(":") + 1 : -1].partition(".")[0]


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
    # Only `COMPLETED`, `CANCELLED` and `MERGED` are final.
    status: TurnStatus | None = None
    reply: str | None = None
    # The words that a reader of the events was left with, once it had applied each restart.
    read: list[str] | None = None


class Delivery(NamedTuple):
    """A caller got a reply, which is that of a later turn if its own was merged."""

    question: str | None
    turn: int
    reply: str
    is_repeat: bool


class Deletion(NamedTuple):
    session: str
    began: float
    # Infinity if the caller never heard the outcome.
    ended: float


class ToolRun(NamedTuple):
    """A tool started. A model asks for a `job` again only if its prompt does not show it."""

    call_id: str
    job: str
    tool: str = WORK
    at: float = 0
    context: str | None = None


class Step(NamedTuple):
    """A handler's step ran and gave `result`, or an attempt at its turn was told of one."""

    question: str
    turn: int
    name: str
    result: int


class Verdict(NamedTuple):
    """A caller tried to decide on a pending call."""

    call_id: str
    # The job that the caller was shown.
    job: str
    # "approve", "deny", or the word that it gave as an answer.
    decision: str
    began: float
    # None if the caller never heard the outcome.
    won: bool | None
    # Whether it was made as the session's user, on a call that is the host's to decide.
    is_forbidden: bool = False


class Attempt(NamedTuple):
    """A turn was running in one process."""

    session_id: str
    turn: int
    process: str
    began: float
    ended: float


class Mishap(NamedTuple):
    """A process crashed, got an error from storage, or was taken for dead."""

    process: str
    began: float
    ended: float


class ShownTurn(NamedTuple):
    """What a reader of a session's feed has of a turn."""

    number: int
    question: str | None
    replaces: int | None
    status: TurnStatus | None = None
    words: list[str] | None = None


@dataclass
class Records:
    prompts: list[Seen] = field(default_factory=list)
    acks: list[Ack] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    tool_runs: list[ToolRun] = field(default_factory=list)
    steps_run: list[Step] = field(default_factory=list)
    steps_returned: list[Step] = field(default_factory=list)
    # Questions that a model refused for their content.
    refused: list[str] = field(default_factory=list)
    # Questions that were appended and then asked. A turn in between makes that two messages.
    saved: list[str] = field(default_factory=list)
    # Questions whose callers were told that nothing was stored.
    rejected: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    # Questions that were sent with `INSTRUCTIONS`, and with themselves as their context.
    with_context: list[str] = field(default_factory=list)
    # Questions that were sent in a way that can resume, and those that were sent or carried on
    # in a way that cannot. A question that was repeated can be in both.
    resumable: list[str] = field(default_factory=list)
    not_resumable: list[str] = field(default_factory=list)
    # Questions that were sent with `on_busy="interrupt"`.
    interrupting: list[str] = field(default_factory=list)
    # Questions that were sent with `on_busy="merge"`.
    merging: list[str] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    # The ids of calls that were cancelled while they ran, in a process that was not closing.
    cut_short: list[str] = field(default_factory=list)
    # Questions whose callers left, and the (session, number) of turns that a caller cancelled.
    cancelled: list[str | tuple[str, int]] = field(default_factory=list)
    # Questions for which a model call failed.
    failed: list[str] = field(default_factory=list)
    # A question, for each process that it killed. Such a question is sent only once.
    kills: list[str] = field(default_factory=list)
    # The (process, key, number) of each adoption that a runtime with `on_resume` heard of, and of
    # each call of that function.
    adopted: list[tuple] = field(default_factory=list)
    announced: list[tuple] = field(default_factory=list)
    # The (key, number) of each turn that was taken from a process which seemed dead.
    released: list[tuple] = field(default_factory=list)
    max_attempts: int = 3
    attempts: list[Attempt] = field(default_factory=list)
    mishaps: list[Mishap] = field(default_factory=list)
    # What was stored while a process of format 1 was alive and not forgotten.
    turns_beside_format_1: list[TurnRecord] = field(default_factory=list)
    rows_beside_format_1: list[MessageRecord | NoteRecord] = field(default_factory=list)
    # Read once all is quiet, before any runtime closes.
    histories: dict[str, list[Message]] = field(default_factory=dict)
    # By session, what readers of its feed and its scope's show at the end, and the true list.
    shown_turns: dict[str, list[ShownTurn]] = field(default_factory=dict)
    shown_lists: dict[str, dict] = field(default_factory=dict)
    stored_lists: dict[str, dict] = field(default_factory=dict)
    # Callers, turns, slots and calls that were still there, in words.
    leftovers: list[str] = field(default_factory=list)
