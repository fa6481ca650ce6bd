"""The writes of an import."""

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
from runtime.values.messages import Usage
from runtime.values.records import Marks, NoteRecord, SessionRecord, StoredTurn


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
        return blobs_size(self.blobs) + sum(
            ROW_BYTES + len(repr(row.data))
            if isinstance(row, NoteRecord)
            else message_size(row.content) + text_size(row.metadata)
            for turn in self.turns
            for row in turn.rows
        )

    def apply(self, ledger: Ledger) -> None:
        ledger.ensure_session(self.created_at)
        ledger.attach(self.blobs)
        for record, rows in self.turns:
            if earlier := ledger.turns.get(record.number):
                ledger.revise()
            ledger.put(record)
            ledger.new_rows += rows[earlier.size if earlier else 0 :]
        ledger.session = ledger.advance(self.updated_at)._replace(usage=self.usage)


@dataclass(frozen=True, slots=True)
class RestoreMarks(Write[None]):
    marks: Marks

    def apply(self, ledger: Ledger) -> None:
        assert ledger.session is not None
        cut, in_use, latest = self.marks
        for slot, summary in ((SummaryKind.IN_USE, in_use), (SummaryKind.LATEST, latest)):
            if summary is not None:
                ledger.summaries[slot] = summary
        ledger.session = ledger.session._replace(
            cut=cut,
            summary_in_use=in_use.through if in_use else 0,
            latest_summary=latest.through if latest else 0,
        )
