"""The writes of an import, and of a fork."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime.errors import ConflictError
from runtime.storage.base import (
    MAX_COMMIT_BYTES,
    ROW_BYTES,
    Lane,
    Write,
    blobs_size,
    message_size,
    text_size,
)
from runtime.storage.ledger import Ledger, SummaryKind
from runtime.values.attachments import Blobs
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, Usage
from runtime.values.records import Marks, NoteRecord, SessionRecord, StoredTurn


def size_of_turns(turns: Sequence[StoredTurn]) -> int:
    return sum(
        ROW_BYTES + len(repr(row.data))
        if isinstance(row, NoteRecord)
        else message_size(row.content) + text_size(row.metadata)
        for turn in turns
        for row in turn.rows
    )


@dataclass(frozen=True, slots=True)
class IfUnchanged(Write[None]):
    """Apply `writes` if the session is idle and still equals `seen`. None of them may raise."""

    seen: SessionRecord | None
    writes: Sequence[Write[Any]]

    @property
    def stored_bytes(self) -> int:
        return ROW_BYTES + sum(write.stored_bytes for write in self.writes)

    @property
    def lane(self) -> Lane:
        return Lane.BULK if self.stored_bytes > MAX_COMMIT_BYTES else Lane.ORDINARY

    def apply(self, ledger: Ledger) -> None:
        if ledger.session != self.seen or ledger.open_turns():
            raise ConflictError("It is in use. Import it again when it is idle.")
        for write in self.writes:
            write.apply(ledger)


@dataclass(frozen=True, slots=True)
class RestoreStart(Write[None]):
    """Create the session as of an earlier time, unless it exists. Its turns must follow."""

    created_at: int

    def apply(self, ledger: Ledger) -> None:
        ledger.ensure_session(self.created_at)


@dataclass(frozen=True, slots=True)
class RestoreTurns(Write[None]):
    """Store ended turns as they are. The first may be a later state of the session's last."""

    turns: Sequence[StoredTurn]
    created_at: int
    updated_at: int
    usage: Usage
    blobs: Blobs | None = field(default=None, repr=False, kw_only=True)

    @property
    def stored_bytes(self) -> int:
        return blobs_size(self.blobs) + size_of_turns(self.turns)

    def apply(self, ledger: Ledger) -> None:
        ledger.ensure_session(self.created_at)
        ledger.attach(self.blobs)
        for record, rows in self.turns:
            if earlier := ledger.turns.get(record.number):
                ledger.revise()
            elif record.replaces:
                ledger.replace(record.replaces, record.number)
            ledger.put(record)
            ledger.new_rows += rows[earlier.size if earlier else 0 :]
        ledger.session = ledger.advance(self.updated_at)._replace(usage=self.usage)


@dataclass(frozen=True, slots=True)
class RestoreMarks(Write[None]):
    marks: Marks

    def apply(self, ledger: Ledger) -> None:
        assert ledger.session is not None
        cut, in_use, latest, effects = self.marks
        for slot, summary in ((SummaryKind.IN_USE, in_use), (SummaryKind.LATEST, latest)):
            ledger.summaries[slot] = summary
        if effects is not None:
            version = ledger.session.effects + 1
            ledger.summaries[SummaryKind.EFFECTS] = effects._replace(through=version)
            ledger.session = ledger.session._replace(effects=version)
        ledger.session = ledger.session._replace(
            cut=cut,
            summary_in_use=in_use.through if in_use else 0,
            latest_summary=latest.through if latest else 0,
        )


def name_is_taken(key: SessionKey) -> ConflictError:
    return ConflictError(
        f"There is already a session {key.conversation!r}. Choose another name, or delete it."
    )


@dataclass(frozen=True, slots=True)
class Fork(Write[None]):
    """Make a new session of copied turns. `size` counts their bytes and those of `blobs`."""

    turns: Sequence[StoredTurn] = field(repr=False)
    title: str | None
    marks: Marks
    at: int
    size: int
    blobs: Blobs = field(repr=False)

    @property
    def stored_bytes(self) -> int:
        return self.size

    @property
    def lane(self) -> Lane:
        return Lane.BULK if self.size > MAX_COMMIT_BYTES else Lane.ORDINARY

    def apply(self, ledger: Ledger) -> None:
        if ledger.session is not None:
            raise name_is_taken(self.key)
        ledger.session = ledger.ensure_session(self.at)._replace(title=self.title)
        RestoreTurns(self.key, self.turns, self.at, self.at, NO_USAGE, blobs=self.blobs).apply(
            ledger
        )
        RestoreMarks(self.key, self.marks).apply(ledger)
