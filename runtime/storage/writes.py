"""The life of a turn, as changes to a ledger. Every storage runs these same rules."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from runtime.errors import ConflictError, SessionBusyError, TurnCancelledError
from runtime.storage.base import Write
from runtime.storage.ledger import Ledger
from runtime.values.messages import NO_USAGE, PromptMessage, TurnStatus, Usage, fingerprint
from runtime.values.records import Claim, Failure, TurnRecord


class OnBusy(StrEnum):
    QUEUE = "queue"
    REJECT = "reject"
    INTERRUPT = "interrupt"


def session_busy(limit: int) -> SessionBusyError:
    return SessionBusyError(
        f"The session already has {limit} open turns. "
        "Wait for one to end, or raise Limits.max_pending_per_session."
    )


@dataclass(frozen=True, slots=True)
class Accept(Write[TurnRecord]):
    """Returns the request's turn. It has `claim` only if it is this run's to answer."""

    claim: Claim
    question: PromptMessage
    metadata: str | None
    request_id: str | None
    on_busy: OnBusy
    max_open: int
    # This process's other runs in the session.
    siblings: Collection[Claim]
    at: int

    @property
    def wanted(self) -> str | None:
        return self.request_id

    def apply(self, ledger: Ledger) -> TurnRecord:
        self._interrupt_orphans(ledger)
        earlier = self._earlier_request(ledger)
        if earlier and (earlier.claim or earlier.status is TurnStatus.COMPLETED):
            return earlier
        self._make_room(ledger)
        if earlier:
            ledger.revise()
            turn = earlier._replace(failure=None)
        else:
            turn = self._store_question(ledger)
        attempt = earlier.attempt + 1 if earlier else 1
        ledger.put(turn._replace(status=TurnStatus.QUEUED, attempt=attempt, claim=self.claim))
        ledger.advance(self.at)
        return ledger.turns[turn.number]

    def _interrupt_orphans(self, ledger: Ledger) -> None:
        """A retry straight after a failed commit must not join the turn that it left open."""
        for turn in ledger.open_turns():
            claim = turn.claim
            if claim and claim.process == self.claim.process and claim not in self.siblings:
                End(self.key, claim, TurnStatus.INTERRUPTED, self.at).apply(ledger)

    def _earlier_request(self, ledger: Ledger) -> TurnRecord | None:
        if self.request_id is None:
            return None
        turn = next((t for t in ledger.turns.values() if t.request_id == self.request_id), None)
        if turn is None:
            return None
        used = f"This request_id belongs to turn {turn.number}"
        if turn.fingerprint != fingerprint(self.question):
            raise ConflictError(f"{used}, which has another text. Use a new one.")
        if turn.status is TurnStatus.CANCELLED:
            raise TurnCancelledError(f"{used}, which was cancelled. Use a new one to ask again.")
        broken = turn.status in (TurnStatus.FAILED, TurnStatus.INTERRUPTED)
        if broken and turn is not ledger.last_turn():
            raise ConflictError(
                f"{used}, which did not complete and has later turns. Use a new one."
            )
        return turn

    def _make_room(self, ledger: Ledger) -> None:
        open_turns = ledger.open_turns()
        if self.on_busy is OnBusy.INTERRUPT:
            for turn in open_turns:
                ledger.put(turn._replace(cancel_requested=True))
        elif open_turns and self.on_busy is OnBusy.REJECT:
            raise SessionBusyError("The session has an open turn. Wait for it, or let this queue.")
        elif len(open_turns) >= self.max_open:
            raise session_busy(self.max_open)

    def _store_question(self, ledger: Ledger) -> TurnRecord:
        last = ledger.last_turn()
        if last and not last.attempt and last.fingerprint == fingerprint(self.question):
            # Gate 4: a front end saved this question beforehand, so the turn adopts it.
            ledger.revise()
            return last._replace(metadata=self.metadata, request_id=self.request_id)
        turn = TurnRecord(
            ledger.ensure_session(self.at).last_turn + 1,
            TurnStatus.QUEUED,
            attempt=1,
            request_id=self.request_id,
            fingerprint=None if self.request_id is None else fingerprint(self.question),
        )
        return ledger.add(turn, self.question, self.at, self.metadata)


@dataclass(frozen=True, slots=True)
class AddStep(Write[TurnRecord | None]):
    """Add a tool call or result to the turn that has `claim`, or return None if none has it."""

    claim: Claim
    message: PromptMessage
    usage: Usage
    at: int

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        turn = ledger.claimed(self.claim)
        return turn and ledger.add(ledger.spend(turn, self.usage), self.message, self.at)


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
            ledger.spend(turn, self.usage)._replace(
                status=self.status,
                claim=None,
                cancel_requested=False,
                refused=turn.refused or (self.failure is not None and self.failure.is_refusal),
                finish_reason=self.finish_reason,
                failure=self.failure,
            )
        )
        ledger.advance(self.at)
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
