"""The writes of what is derived from a session's turns: its cut, its summaries and its vectors."""

from dataclasses import dataclass

from runtime.storage.base import ROW_BYTES, Write, text_size
from runtime.storage.ledger import Ledger, SummaryKind
from runtime.values.embeddings import VectorChange
from runtime.values.records import Claim, Summary
from runtime.values.replaced import NONE_REPLACED, Replaced


@dataclass(frozen=True, slots=True)
class MoveCut(Write[bool]):
    """Store the cut that a running turn made, together with the summary that it now uses."""

    claim: Claim
    cut: int
    summary: Summary | None

    @property
    def stored_bytes(self) -> int:
        return ROW_BYTES + (text_size(self.summary.text) if self.summary else 0)

    def apply(self, ledger: Ledger) -> bool:
        session = ledger.session
        turn = ledger.claimed(self.claim)
        if session is None or turn is None or session.replaced.by(turn.number):
            return False
        if self.summary is not None and self.summary.through != session.summary_in_use:
            ledger.summaries[SummaryKind.IN_USE] = self.summary
            session = session._replace(summary_in_use=self.summary.through)
        ledger.session = session._replace(cut=self.cut)
        return True


@dataclass(frozen=True, slots=True)
class ProposeSummary(Write[bool]):
    """Keep a summary if its session, and the summary `base` that it builds on, are the same."""

    session_id: int
    base: int
    summary: Summary
    # The turns that were replaced when it was begun, and so are not in it.
    replaced: Replaced = NONE_REPLACED

    @property
    def stored_bytes(self) -> int:
        return ROW_BYTES + text_size(self.summary.text)

    def apply(self, ledger: Ledger) -> bool:
        session = ledger.session
        if session is None or (session.id, session.latest_summary) != (self.session_id, self.base):
            return False
        # Turns before `head` never change, so the span is the one that was read.
        if not self.base < self.summary.through < session.head:
            return False
        through = self.summary.through
        if session.replaced.through(through) != self.replaced.through(through):
            return False
        ledger.summaries[SummaryKind.LATEST] = self.summary
        ledger.session = session._replace(latest_summary=self.summary.through)
        return True


@dataclass(frozen=True, slots=True)
class KeepEffects(Write[bool]):
    """Store the note of the tools that ran in replaced turns, as a running turn has extended it."""

    claim: Claim
    text: str

    @property
    def stored_bytes(self) -> int:
        return ROW_BYTES + text_size(self.text)

    def apply(self, ledger: Ledger) -> bool:
        if ledger.session is None or ledger.claimed(self.claim) is None:
            return False
        version = ledger.session.effects + 1
        ledger.summaries[SummaryKind.EFFECTS] = Summary(version, self.text)
        ledger.session = ledger.session._replace(effects=version)
        return True


@dataclass(frozen=True, slots=True)
class KeepVectors(Write[bool]):
    """Refused if the session was deleted meanwhile, so that no vector outlives its text."""

    session_id: int
    change: VectorChange

    @property
    def stored_bytes(self) -> int:
        return ROW_BYTES + sum(ROW_BYTES + len(each) for each in self.change.vectors.values())

    def apply(self, ledger: Ledger) -> bool:
        if ledger.session is None or ledger.session.id != self.session_id:
            return False
        ledger.vectors += (self.change,)
        return True
