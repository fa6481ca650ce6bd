"""The writes of a session's reminders. None of them counts as activity in the session."""

from collections.abc import Iterable
from dataclasses import dataclass

from runtime.errors import ConflictError, NotFoundError
from runtime.storage.base import Write
from runtime.storage.ledger import Ledger
from runtime.values.reminders import MAX_REMINDERS, ReminderRecord, Reminders


def _store(ledger: Ledger, reminders: Iterable[ReminderRecord]) -> None:
    assert ledger.session is not None
    ledger.session = ledger.session._replace(reminders=tuple(sorted(reminders)))


@dataclass(frozen=True, slots=True)
class SetReminder(Write[None]):
    """Store a reminder, in place of any that has its name."""

    reminder: ReminderRecord

    def apply(self, ledger: Ledger) -> None:
        if ledger.session is None:
            raise NotFoundError("There is no such session. Store a message before a reminder.")
        others = [each for each in ledger.session.reminders if each.name != self.reminder.name]
        if len(others) >= MAX_REMINDERS:
            raise ConflictError(
                f"The session has {MAX_REMINDERS} reminders, which is the most. Cancel one first."
            )
        _store(ledger, [*others, self.reminder])


@dataclass(frozen=True, slots=True)
class CancelReminder(Write[bool]):
    name: str

    def apply(self, ledger: Ledger) -> bool:
        stored = ledger.session.reminders if ledger.session else ()
        others = [each for each in stored if each.name != self.name]
        if len(others) == len(stored):
            return False
        _store(ledger, others)
        return True


@dataclass(frozen=True, slots=True)
class SettleReminder(Write[None]):
    """Remove a reminder that fired, or put `retry` in its place. One set since then stays."""

    session_id: int
    fired: ReminderRecord
    retry: ReminderRecord | None

    def apply(self, ledger: Ledger) -> None:
        session = ledger.session
        if session and session.id == self.session_id and self.fired in session.reminders:
            others = [each for each in session.reminders if each != self.fired]
            _store(ledger, [*others, self.retry] if self.retry else others)


@dataclass(frozen=True, slots=True)
class RestoreReminders(Write[None]):
    reminders: Reminders

    def apply(self, ledger: Ledger) -> None:
        _store(ledger, self.reminders)
