"""One session inside a transaction: what was loaded, and what must be saved."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import Any

from runtime.values.attachments import Blobs
from runtime.values.charges import CountBatch
from runtime.values.embeddings import VectorChange
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, TurnStatus, Usage
from runtime.values.records import (
    Claim,
    MessageRecord,
    NoteRecord,
    SessionRecord,
    Summary,
    TurnRecord,
    Unclaimed,
)
from runtime.values.reminders import earliest_by_queue


class SummaryKind(StrEnum):
    """A session keeps two summaries, and a note of the tools that ran in replaced turns."""

    IN_USE = "in_use"
    LATEST = "latest"
    EFFECTS = "effects"


class Ledger:
    """Holds the session's row, its turns from `head` on, and any turn a write asked for.

    If any of those is missing or cannot be decoded, it holds only `damaged`, and can only be
    dropped.
    """

    vectors: tuple[VectorChange, ...] = ()
    damaged: SessionRecord | None = None
    # The processes that watch it, where a backend loads them with it.
    watchers: Collection[int] = ()
    # They are saved in the session's transaction, and have nothing else to do with it.
    counts: CountBatch | None = None

    def __init__(
        self, key: SessionKey, session: SessionRecord | None, turns: Iterable[TurnRecord]
    ) -> None:
        self.key = key
        self.turns = {turn.number: turn for turn in turns}
        if (
            session
            and session.last_turn
            and not {session.head, session.last_turn} <= self.turns.keys()
        ):
            self.damaged, session = session, None
            self.turns.clear()
        self.loaded = session
        self.session = session
        self.loaded_turns = self.turns.copy()
        self.changed: set[int] = set()
        self.new_rows: list[MessageRecord | NoteRecord] = []
        self.new_blobs: dict[str, bytes] = {}
        # None removes the stored one.
        self.summaries: dict[SummaryKind, Summary | None] = {}
        self.dropped: SessionRecord | None = None
        self.loaded_claims = {turn.claim for turn in self.turns.values() if turn.claim}

    @classmethod
    def of_damaged(cls, session: SessionRecord) -> "Ledger":
        ledger = cls(session.key, None, ())
        ledger.damaged = session
        return ledger

    @property
    def dropped_damaged(self) -> bool:
        """Whether it deleted a session whose claims and index entries could not be loaded."""
        return self.dropped is not None and self.loaded is None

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
        """The open turns in order, whether or not they have a claim."""
        return sorted(turn for turn in self.turns.values() if turn.status.is_open)

    def unclaimed_change(self) -> tuple[Unclaimed | None, Unclaimed | None]:
        """The entry to remove from the index of unclaimed turns, and then the entry to add."""
        before = _unclaimed(self.loaded, self.loaded_turns)
        after = _unclaimed(self.session, self.turns)
        return (None, None) if before == after else (before, after)

    def reminder_change(self) -> dict[str, int] | None:
        """All of its entries in the index of reminders, or None if the stored ones are right."""
        before = self.loaded.reminders if self.loaded else ()
        after = self.session.reminders if self.session else ()
        if before == after and not (self.dropped and (before or self.dropped_damaged)):
            return None
        return earliest_by_queue(after)

    def last_turn(self) -> TurnRecord | None:
        return self.turns.get(self.session.last_turn) if self.session else None

    def requested(self, request_id: str | None) -> TurnRecord | None:
        """The turn that has this id. A write must name the id as `wanted`."""
        if request_id is None:
            return None
        return next((turn for turn in self.turns.values() if turn.request_id == request_id), None)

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
        self.new_rows.append(row)
        return self.put(turn._replace(size=turn.size + 1))

    def attach(self, blobs: Blobs | None) -> None:
        """Store the bytes that new messages refer to. A session keeps each id once."""
        if blobs:
            self.new_blobs.update(blobs)

    def note(self, turn: TurnRecord, kind: str, data: Mapping[str, Any], at: int) -> TurnRecord:
        """Put `turn`, with one more note. `data` must be JSON."""
        self.new_rows.append(NoteRecord(turn.number, turn.size, turn.attempt, at, kind, data))
        return self.put(turn._replace(size=turn.size + 1))

    def spend(self, turn: TurnRecord, usage: Usage) -> TurnRecord:
        """Add `usage` to the session's total, and return `turn` with it added."""
        assert self.session is not None
        self.session = self.session._replace(usage=self.session.usage + usage)
        return turn._replace(usage=turn.usage + usage)

    def advance(self, at: int) -> SessionRecord:
        """Start the first open turn if it has a claim, and update the session's row.

        Call this after any change to a turn's status or claim.
        """
        session = self.ensure_session(at)
        last = max(self.turns)
        first_open = _first_open(self.turns)
        if first_open and first_open.claim and first_open.status is TurnStatus.QUEUED:
            self.put(first_open._replace(status=TurnStatus.RUNNING))
        self.session = session._replace(
            last_turn=last,
            head=first_open.number if first_open else last,
            updated_at=max(at, session.updated_at),
        )
        return self.session

    def revise(self) -> None:
        """Record that the last turn changes although it had ended, so that caches drop it."""
        assert self.session is not None
        self.session = self.session._replace(revision=self.session.revision + 1)

    def replace(self, first: int, by: int) -> None:
        """Let the new turn `by` replace those from `first` on, and drop what was made of them."""
        assert self.session is not None
        session = self.session._replace(replaced=self.session.replaced.add(first, by))
        if first < by - 1 or max(session.cut, session.latest_summary) >= first:
            # The next turn makes a new cut, since the old one may leave it too little verbatim.
            session = session._replace(cut=0, summary_in_use=0)
            self.summaries[SummaryKind.IN_USE] = None
        if session.latest_summary >= first:
            session = session._replace(latest_summary=0)
            self.summaries[SummaryKind.LATEST] = None
        self.session = session

    def drop(self) -> None:
        """Delete the session. A later write in this transaction starts a new one."""
        if self.damaged:
            self.dropped, self.damaged = self.damaged, None
        elif not self.is_new:
            self.dropped = self.session
        self.session = None
        self.turns.clear()
        self.changed.clear()
        self.new_rows.clear()
        self.new_blobs.clear()
        self.summaries.clear()
        self.vectors = ()


def _first_open(turns: Mapping[int, TurnRecord]) -> TurnRecord | None:
    first = None
    for turn in turns.values():
        if turn.status.is_open and (first is None or turn.number < first.number):
            first = turn
    return first


def _unclaimed(session: SessionRecord | None, turns: Mapping[int, TurnRecord]) -> Unclaimed | None:
    turn = _first_open(turns)
    if session is None or turn is None or turn.claim:
        return None
    queue = (turn.resume or "") if turn.is_suspended else ""
    return Unclaimed(session.key, session.id, turn.number, queue, turn.wake_at, turn.deaths)
