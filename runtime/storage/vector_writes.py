"""The write that keeps a session's vectors."""

from dataclasses import dataclass

from runtime.storage.base import Write
from runtime.storage.ledger import Ledger
from runtime.values.embeddings import VectorChange


@dataclass(frozen=True, slots=True)
class KeepVectors(Write[bool]):
    """Refused if the session was deleted meanwhile, so that no vector outlives its text."""

    session_id: int
    change: VectorChange

    def apply(self, ledger: Ledger) -> bool:
        if ledger.session is None or ledger.session.id != self.session_id:
            return False
        ledger.vectors += (self.change,)
        return True
