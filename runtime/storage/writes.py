"""The life of a turn, as changes to a ledger. Every storage runs these same rules."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from runtime.errors import NotFoundError
from runtime.storage.base import Write
from runtime.storage.ledger import Ledger
from runtime.values.messages import NO_USAGE, PromptMessage, Role, TurnStatus, Usage, is_placeholder
from runtime.values.records import Claim, Failure, NewMessage, TurnRecord


def fingerprint(question: PromptMessage) -> bytes:
    return hashlib.blake2b(question.text.encode(), digest_size=16).digest()


@dataclass(frozen=True, slots=True)
class Append(Write[None]):
    """Store messages that no model of ours wrote. Each user message begins a turn."""

    messages: Sequence[NewMessage]
    at: int

    def apply(self, ledger: Ledger) -> None:
        number = ledger.ensure_session(self.at).last_turn
        turn = ledger.last_turn()
        if turn is None or turn.attempt or self.messages[0].content.role is Role.USER:
            turn = None
        else:  # The answer to a question that was appended before.
            ledger.revise()
        asks = (at for at, each in enumerate(self.messages) if each.content.role is Role.USER)
        last_question = max(asks, default=None)
        for index, (content, created_at, metadata) in enumerate(self.messages):
            if turn is None or content.role is Role.USER:
                number += 1
                asked = fingerprint(content) if index == last_question else None
                turn = TurnRecord(number, TurnStatus.COMPLETED, fingerprint=asked)
            elif turn.fingerprint and not is_placeholder(content):
                turn = turn._replace(fingerprint=None)
            turn = ledger.add(
                turn, content, self.at if created_at is None else created_at, metadata
            )
        ledger.advance(self.at)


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


@dataclass(frozen=True, slots=True)
class Rename(Write[None]):
    title: str

    def apply(self, ledger: Ledger) -> None:
        if ledger.session is None:
            raise NotFoundError("There is no such session. Send a message before naming it.")
        ledger.session = ledger.session._replace(title=self.title)


@dataclass(frozen=True, slots=True)
class Delete(Write[bool]):
    """With `idle_before`, spare a session that has been active since then."""

    idle_before: int | None = None

    def apply(self, ledger: Ledger) -> bool:
        if ledger.session is None:
            return False
        if self.idle_before is not None and (
            ledger.session.updated_at >= self.idle_before or ledger.open_turns()
        ):
            return False
        ledger.drop()
        return True
