"""The life of a turn, as changes to a ledger. Every storage runs these same rules."""

from dataclasses import dataclass

from runtime.storage.base import Write
from runtime.storage.ledger import Ledger
from runtime.values.errors import NotFoundError, SessionBusyError
from runtime.values.messages import NO_USAGE, PromptMessage, TurnStatus, Usage
from runtime.values.records import Claim, Failure, TurnRecord


def session_busy(limit: int) -> SessionBusyError:
    return SessionBusyError(
        f"The session already has {limit} open turns. "
        "Wait for one to end, or raise Limits.max_pending_per_session."
    )


@dataclass(frozen=True, slots=True)
class Accept(Write[TurnRecord]):
    """Store a question as the session's next turn."""

    claim: Claim
    question: PromptMessage
    metadata: str | None
    max_open: int
    at: int

    def apply(self, ledger: Ledger) -> TurnRecord:
        if len(ledger.open_turns()) >= self.max_open:
            raise session_busy(self.max_open)
        number = ledger.ensure_session(self.at).last_turn + 1
        turn = TurnRecord(number, TurnStatus.QUEUED, attempt=1, claim=self.claim)
        ledger.add(turn, self.question, self.at, self.metadata)
        ledger.advance(self.at)
        return ledger.turns[number]


@dataclass(frozen=True, slots=True)
class End(Write[TurnRecord | None]):
    """End the turn that has `claim`. If none has it any longer, change nothing and return None."""

    claim: Claim
    status: TurnStatus
    at: int
    message: PromptMessage | None = None
    usage: Usage = NO_USAGE
    finish_reason: str | None = None
    failure: Failure | None = None

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        turn = ledger.claimed(self.claim)
        if turn is None:
            return None
        if self.message is not None:
            turn = ledger.add(turn, self.message, self.at)
        turn = ledger.put(
            turn._replace(
                status=self.status,
                claim=None,
                cancel_requested=False,
                refused=turn.refused or (self.failure is not None and self.failure.is_refusal),
                finish_reason=self.finish_reason,
                failure=self.failure,
                usage=turn.usage + self.usage,
            )
        )
        session = ledger.advance(self.at)
        ledger.session = session._replace(usage=session.usage + self.usage)
        return turn


@dataclass(frozen=True, slots=True)
class RequestCancel(Write[None]):
    """Ask the turn's process to cancel it. Only that process has the text so far."""

    session_id: int
    number: int

    def apply(self, ledger: Ledger) -> None:
        turn = ledger.turns.get(self.number)
        if ledger.session and ledger.session.id == self.session_id and turn and turn.claim:
            ledger.put(turn._replace(cancel_requested=True))


@dataclass(frozen=True, slots=True)
class Inspect(Write[None]):
    """Change nothing. Its outcome shows the session, in order with this process's writes."""

    def apply(self, ledger: Ledger) -> None:
        return None


@dataclass(frozen=True, slots=True)
class Rename(Write[None]):
    title: str

    def apply(self, ledger: Ledger) -> None:
        if ledger.session is None:
            raise NotFoundError("There is no such session. Send a message before naming it.")
        ledger.session = ledger.session._replace(title=self.title)


@dataclass(frozen=True, slots=True)
class Delete(Write[bool]):
    def apply(self, ledger: Ledger) -> bool:
        existed = ledger.session is not None
        ledger.drop()
        return existed
