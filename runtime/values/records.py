"""Conversations as they are stored. Times are microseconds since the Unix epoch."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

from runtime.errors import ErrorKind
from runtime.values.attachments import Attachment
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, PromptMessage, Role, TurnStatus, Usage
from runtime.values.reminders import Reminders
from runtime.values.replaced import NONE_REPLACED, Replaced

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def now() -> int:
    return time.time_ns() // 1000


def to_datetime(stamp: int) -> datetime:
    return _EPOCH + stamp * _MICROSECOND


def to_stamp(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def message_id(session_id: int, turn: int, seq: int) -> str:
    return f"{session_id:016x}-{turn}-{seq}"


class SessionRecord(NamedTuple):
    id: int
    key: SessionKey
    created_at: int
    updated_at: int
    title: str | None = None
    last_turn: int = 0
    # The first open turn, claimed or not, else the last turn. A write reads nothing before it.
    head: int = 0
    # Counts changes to a turn that had ended. Only the last turn can have one.
    revision: int = 0
    # Turns up to `cut` are no longer sent verbatim.
    cut: int = 0
    # Summaries are named by the last turn that they cover; 0 is none.
    summary_in_use: int = 0
    latest_summary: int = 0
    usage: Usage = NO_USAGE
    # It follows from its turns' `replaces`, and is here so that no reader has to find those.
    replaced: Replaced = NONE_REPLACED
    # The version of its note of the tools that ran in replaced turns; 0 is none.
    effects: int = 0
    reminders: Reminders = ()


class Claim(NamedTuple):
    """The right to write to an open turn: a process, and one of its runs. Never reused."""

    process: int
    run: int


class Failure(NamedTuple):
    """Why a turn did not complete. Only a model's failure has a `kind`.

    One that is `retryable` and has no `kind` was an `OverloadedError`.
    """

    message: str
    kind: ErrorKind | None = None
    retryable: bool = False

    @property
    def is_refusal(self) -> bool:
        """Whether the prompt's content may have caused it."""
        return self.kind in (ErrorKind.CONTENT_FILTER, ErrorKind.BAD_REQUEST)


class Fit(NamedTuple):
    """How prompts must be cut for `model`, a hash, which refused the one after turn `turn`."""

    model: str
    turn: int
    # The most tokens in a whole prompt.
    max_tokens: int | None = None
    # The turns up to this one are left out.
    skip_through: int = 0


class TurnRecord(NamedTuple):
    """A turn without its rows. An open turn is in one of four states:

    - queued, with a claim: a process will run it once the turns before it have ended;
    - running, which always has a claim;
    - queued, with no claim ("suspended"): it awaits a process that adopts it;
    - waiting, which never has a claim: it awaits a person's decision.
    """

    number: int
    status: TurnStatus
    # 0 for a turn that was appended and never run.
    attempt: int = 0
    # The number of its rows: messages and notes.
    size: int = 0
    claim: Claim | None = None
    cancel_requested: bool = False
    request_id: str | None = None
    # A hash of the question, kept where a later request must be compared with it.
    fingerprint: bytes | None = None
    # Some attempt was refused for its content. A new attempt does not clear this.
    refused: bool = False
    finish_reason: str | None = None
    failure: Failure | None = None
    usage: Usage = NO_USAGE
    # JSON that a turn brought to a question which was already stored.
    metadata: str | None = None
    # The name of the runtime that may adopt it. It has the limits of a part of a key.
    resume: str | None = None
    # JSON from which another process can rebuild the request. Storage does not read it.
    options: str | None = None
    # The attempts that died with their process. One that is running is counted in advance.
    deaths: int = 0
    # When a process should look at it again, while it has no claim.
    wake_at: int | None = None
    # The process whose `on_resume` was given the turn, and so delivers its reply.
    adopter: int | None = None
    fit: Fit | None = None
    # It stands in place of that turn, and of all between the two.
    replaces: int | None = None
    # Set while a turn that was sent with `merge` is open: when its burst's first message came.
    burst_at: int | None = None
    # The later turn that answers for it. An open turn that has this gives way at its next chance.
    merged_into: int | None = None
    # It is waiting, and only for decisions that its user may make.
    awaits_user: bool = False

    @property
    def is_suspended(self) -> bool:
        return self.claim is None and self.status is TurnStatus.QUEUED


class Unclaimed(NamedTuple):
    """The first open turn of a session, when that turn has no claim."""

    key: SessionKey
    session_id: int
    number: int
    # A suspended turn's `resume` name. It is "" if the turn has none, or is waiting.
    queue: str
    wake_at: int | None
    deaths: int


class MessageRecord(NamedTuple):
    turn: int
    seq: int
    attempt: int
    created_at: int
    content: PromptMessage
    metadata: str | None = None


class Landmark(NamedTuple):
    """One stored row. While storage has that very row, it also has every row that came before it.

    After a failover that lost commits, other rows can take the same numbers, but not the same time.
    """

    turn: int
    seq: int
    stamp: int

    @classmethod
    def of(cls, turn: int, seq: int, created_at: int, message: PromptMessage) -> Self:
        return cls(turn, seq, hash((created_at, message.text)))

    @classmethod
    def of_row(cls, row: MessageRecord) -> Self:
        return cls.of(row.turn, row.seq, row.created_at, row.content)


class NoteRecord(NamedTuple):
    """A fact that the runtime records about a turn. No prompt, history or search shows it."""

    turn: int
    seq: int
    attempt: int
    created_at: int
    kind: str
    data: Mapping[str, Any]


class NewMessage(NamedTuple):
    """A message that a caller appends. Without `created_at` it gets the time of the write."""

    content: PromptMessage
    created_at: int | None = None
    metadata: str | None = None
    # Those that `content` refers to.
    attachments: tuple[Attachment, ...] = ()


class StoredTurn(NamedTuple):
    record: TurnRecord
    rows: tuple[MessageRecord | NoteRecord, ...]

    @property
    def messages(self) -> list[MessageRecord]:
        """The messages, except for the unfinished replies that a later attempt replaced."""
        attempt = self.record.attempt
        return [
            row
            for row in self.rows
            if isinstance(row, MessageRecord)
            and (
                row.attempt == attempt
                or row.content.role is not Role.ASSISTANT
                or row.content.tool_calls
            )
        ]

    @property
    def notes(self) -> list[NoteRecord]:
        """The notes of every attempt, in order."""
        return [row for row in self.rows if isinstance(row, NoteRecord)]


# A turn's private state: the name and the JSON of each value that its body kept.
Kept = tuple[tuple[str, str], ...]


class PastTurn(NamedTuple):
    """All that a later prompt needs of a turn."""

    number: int
    status: TurnStatus
    messages: tuple[PromptMessage, ...]
    # Some attempt was refused, so the unanswered turns just before it are withheld.
    refused: bool = False
    fit: Fit | None = None
    # Only a completed turn has any, since the gates cannot clean what they cannot read.
    kept: Kept = ()

    @property
    def withheld(self) -> bool:
        return self.refused and self.status is not TurnStatus.COMPLETED

    @classmethod
    def of(cls, record: TurnRecord, messages: tuple[PromptMessage, ...], kept: Kept = ()) -> Self:
        kept = kept if record.status is TurnStatus.COMPLETED else ()
        return cls(record.number, record.status, messages, record.refused, record.fit, kept)


class Summary(NamedTuple):
    through: int
    text: str


class Marks(NamedTuple):
    """A session's cut, the summary that its prompts use, and the one to use after the next cut."""

    cut: int = 0
    in_use: Summary | None = None
    latest: Summary | None = None
    # Its text is the JSON of `memory.effects.Effects`, and its `through` a version.
    effects: Summary | None = None

    def are_those_of(self, session: SessionRecord) -> bool:
        through = (each.through if each else 0 for each in (self.in_use, self.latest, self.effects))
        return (*through,) == (session.summary_in_use, session.latest_summary, session.effects)


NO_MARKS = Marks()
