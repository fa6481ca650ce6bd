"""One session inside a transaction: what was loaded, and what must be saved."""

import secrets
from collections.abc import Iterable
from enum import StrEnum

from runtime.values.embeddings import VectorChange
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, TurnStatus, Usage
from runtime.values.records import Claim, MessageRecord, SessionRecord, Summary, TurnRecord


class SummaryKind(StrEnum):
    """A session keeps two summaries."""

    IN_USE = "in_use"
    LATEST = "latest"


class Ledger:
    """Holds the session's row, its turns from `head` on, and any turn a write asked for."""

    vectors: tuple[VectorChange, ...] = ()

    def __init__(
        self, key: SessionKey, session: SessionRecord | None, turns: Iterable[TurnRecord]
    ) -> None:
        self.key = key
        self.loaded = session
        self.session = session
        self.turns = {turn.number: turn for turn in turns}
        self.changed: set[int] = set()
        self.messages: list[MessageRecord] = []
        self.summaries: dict[SummaryKind, Summary] = {}
        self.dropped: SessionRecord | None = None
        self.loaded_claims = {turn.claim for turn in self.turns.values() if turn.claim}

    @property
    def is_new(self) -> bool:
        """Whether `session` has no row yet."""
        return self.loaded is None or self.dropped is not None

    def is_new_turn(self, number: int) -> bool:
        return self.loaded is None or self.dropped is not None or number > self.loaded.last_turn

    def to_notify(self, writer: int) -> set[int]:
        """The other processes whose open turns this transaction may affect."""
        if not self.changed and not self.dropped:
            return set()
        return {claim.process for claim in self.loaded_claims} - {writer}

    def open_turns(self) -> list[TurnRecord]:
        return sorted(turn for turn in self.turns.values() if turn.claim)

    def last_turn(self) -> TurnRecord | None:
        return self.turns.get(self.session.last_turn) if self.session else None

    def claimed(self, claim: Claim) -> TurnRecord | None:
        return next((turn for turn in self.turns.values() if turn.claim == claim), None)

    def ensure_session(self, at: int) -> SessionRecord:
        if self.session is None:
            # Random, so that an id is never reused and no backend has to hand them out.
            self.session = SessionRecord(secrets.randbits(63), self.key, at, at)
        return self.session

    def put(self, turn: TurnRecord) -> TurnRecord:
        self.turns[turn.number] = turn
        self.changed.add(turn.number)
        return turn

    def add(
        self, turn: TurnRecord, content: PromptMessage, at: int, metadata: str | None = None
    ) -> TurnRecord:
        """Put `turn`, with one more message."""
        row = MessageRecord(turn.number, turn.size, turn.attempt, at, content, metadata)
        self.messages.append(row)
        return self.put(turn._replace(size=turn.size + 1))

    def spend(self, turn: TurnRecord, usage: Usage) -> TurnRecord:
        """Add `usage` to the session's total, and return `turn` with it added."""
        assert self.session is not None
        self.session = self.session._replace(usage=self.session.usage + usage)
        return turn._replace(usage=turn.usage + usage)

    def advance(self, at: int) -> SessionRecord:
        """After turns have changed: let the first open one run, and update the session's row."""
        session = self.ensure_session(at)
        last = max(self.turns)
        first_open = min((turn for turn in self.turns.values() if turn.claim), default=None)
        if first_open and first_open.status is TurnStatus.QUEUED:
            self.put(first_open._replace(status=TurnStatus.RUNNING))
        self.session = session._replace(
            last_turn=last,
            head=first_open.number if first_open else last,
            updated_at=max(at, session.updated_at),
        )
        return self.session

    def revise(self) -> None:
        """The last turn had ended, and is about to change. Copies of it are now wrong."""
        assert self.session is not None
        self.session = self.session._replace(revision=self.session.revision + 1)

    def drop(self) -> None:
        """Delete the session. A later write in this transaction starts a new one."""
        if not self.is_new:
            self.dropped = self.session
        self.session = None
        self.turns.clear()
        self.changed.clear()
        self.messages.clear()
        self.summaries.clear()
        self.vectors = ()
