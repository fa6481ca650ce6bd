"""The writes by which an open turn gives up its claim, and gets a new one.

    running or queued ──Suspend──▶ suspended ──Adopt──▶ running
    running ──Suspend(wait)──▶ waiting ──the last Decide──▶ running
                                  ├──Expire──▶ cancelled
                                  └──an Accept with `merge`, if it awaits its user──▶ ended

`Release`, in `writes.py`, suspends the turn of a run that is gone.
"""

from dataclasses import dataclass, field, replace
from typing import Self

from runtime.storage.base import ROW_BYTES, Write, message_size, text_size
from runtime.storage.ledger import Ledger
from runtime.storage.writes import end_turn, note_size, suspend_turn
from runtime.values.messages import PromptMessage, TurnStatus, Usage
from runtime.values.progress import Note
from runtime.values.records import Claim, Failure, TurnRecord

# The `resume` of a turn that cannot resume, while it is suspended behind a waiting one.
UNNAMED = "(unnamed)"


@dataclass(frozen=True, slots=True)
class CountAttempt(Write[TurnRecord | None]):
    """Count the attempt of a turn that was queued. A process cannot count its own death later."""

    claim: Claim

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        turn = ledger.claimed(self.claim)
        return turn and ledger.put(turn._replace(deaths=turn.deaths + 1))


@dataclass(frozen=True, slots=True, kw_only=True)
class Suspend(Write[TurnRecord | None]):
    """Give up the claim, and leave the turn open. Return None if the claim was already gone."""

    claim: Claim
    at: int
    options: str
    usage: Usage
    # Whether the body was called, so that readers may have text which will be written again.
    began: bool
    # Whether the attempt was counted in advance, and did not die after all.
    uncount: bool
    # With these two the turn waits for decisions. Without them it waits to be adopted.
    wait: Note | None = None
    wake_at: int | None = None
    # The values that the body kept since its last write. They are stored only with a wait.
    state: Note | None = field(default=None, repr=False)

    @property
    def stored_bytes(self) -> int:
        return ROW_BYTES + text_size(self.options) + note_size(self.wait) + note_size(self.state)

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        if (turn := ledger.claimed(self.claim)) is None:
            return None
        turn = ledger.spend(turn, self.usage)._replace(options=self.options)
        if self.wait is None or turn.cancel_requested:
            turn = turn._replace(resume=turn.resume or UNNAMED, deaths=turn.deaths - self.uncount)
            return suspend_turn(ledger, turn, self.at, restart=self.began)
        # Each wait needs a person, so a turn that gets this far cannot be in a loop of crashes.
        turn = turn._replace(status=TurnStatus.WAITING, claim=None, deaths=0, wake_at=self.wake_at)
        if self.state is not None:
            turn = ledger.note(turn, *self.state, self.at)
        awaits_user = all(call["by"] == "user" for call in self.wait.data["calls"])
        return _wait(ledger, ledger.note(turn, *self.wait, self.at), awaits_user, self.at)


def _wait(ledger: Ledger, turn: TurnRecord, awaits_user: bool, at: int) -> TurnRecord:
    """Leave the turn waiting, unless only its user could decide, and has written again."""
    if awaits_user and turn.merged_into:
        return end_turn(ledger, turn, TurnStatus.MERGED, at)
    turn = ledger.put(turn._replace(awaits_user=awaits_user))
    ledger.advance(at)
    return turn


def _first_open(ledger: Ledger, session_id: int, number: int) -> TurnRecord | None:
    """Return the turn, if it is the first open one of that very session."""
    session, turn = ledger.session, ledger.turns.get(number)
    if session and turn and (session.id, session.head) == (session_id, number):
        return turn if turn.status.is_open else None
    return None


def _run_again(ledger: Ledger, turn: TurnRecord, claim: Claim, at: int) -> TurnRecord:
    deaths = turn.deaths + (turn.resume is not None)
    turn = ledger.put(
        turn._replace(status=TurnStatus.RUNNING, claim=claim, deaths=deaths, wake_at=None)
    )
    ledger.advance(at)
    return turn


@dataclass(frozen=True, slots=True)
class Adopt(Write[TurnRecord | None]):
    """Claim a suspended turn, if it is still exactly as it was `seen`. Otherwise return None."""

    session_id: int
    seen: TurnRecord
    claim: Claim
    at: int
    # Whether the adopting process has an `on_resume`, which takes over delivering the reply.
    delivers: bool = False

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        turn = _first_open(ledger, self.session_id, self.seen.number)
        if turn is None or turn != self.seen or not turn.is_suspended:
            return None
        if turn.resume == UNNAMED:
            turn = turn._replace(resume=None)
        if self.delivers:
            turn = turn._replace(adopter=self.claim.process)
        return _run_again(ledger, turn, self.claim, self.at)


@dataclass(frozen=True, slots=True)
class GiveUp(Write[bool]):
    """End a suspended turn as interrupted, if it is still exactly as it was `seen`."""

    session_id: int
    seen: TurnRecord
    reason: str
    at: int

    def apply(self, ledger: Ledger) -> bool:
        turn = _first_open(ledger, self.session_id, self.seen.number)
        if turn is None or turn != self.seen:
            return False
        end_turn(ledger, turn, TurnStatus.INTERRUPTED, self.at, failure=Failure(self.reason))
        return True


@dataclass(frozen=True, slots=True, kw_only=True)
class Decide(Write[TurnRecord | None]):
    """Record a decision on a waiting turn, whose caller has read it when it had `size` rows.

    If it has changed since, return None, and the caller reads it again. So of two decisions that
    are made at once, the second always sees the first.
    """

    session_id: int
    number: int
    size: int
    at: int
    note: Note
    # What the model is told, unless the call was approved and will run.
    result: PromptMessage | None
    # The last decision brings a claim, and says whether the turn can still resume.
    claim: Claim | None = None
    resume: str | None = None
    options: str | None = None
    # Or, in a runtime of another name, it leaves the turn for its own app to adopt.
    suspend: bool = False
    # Whether the calls that are left are all the user's to decide.
    awaits_user: bool = False

    def with_claim(self, claim: Claim) -> Self:
        return replace(self, claim=claim)

    @property
    def stored_bytes(self) -> int:
        return message_size(self.result) + text_size(self.options) + len(repr(self.note))

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        Expire(self.key, self.at).apply(ledger)
        turn = _first_open(ledger, self.session_id, self.number)
        if turn is None or turn.status is not TurnStatus.WAITING or turn.size != self.size:
            return None
        turn = ledger.note(turn._replace(awaits_user=False), *self.note, self.at)
        if self.result is not None:
            turn = ledger.add(turn, self.result, self.at)
        if self.suspend:
            return suspend_turn(ledger, turn._replace(wake_at=None), self.at, restart=False)
        if self.claim is None:
            return _wait(ledger, turn, self.awaits_user, self.at)
        turn = turn._replace(resume=self.resume, options=self.options)
        return _run_again(ledger, turn, self.claim, self.at)


@dataclass(frozen=True, slots=True)
class Expire(Write[bool]):
    """Cancel the session's waiting turn, if its time is up."""

    at: int

    def apply(self, ledger: Ledger) -> bool:
        for turn in ledger.open_turns()[:1]:
            if turn.status is TurnStatus.WAITING and (turn.wake_at or 0) <= self.at:
                reason = Failure("The turn was cancelled, because nobody decided on it in time.")
                end_turn(ledger, turn, TurnStatus.CANCELLED, self.at, failure=reason)
                return True
        return False

    def apply_to_damaged(self, ledger: Ledger) -> bool:
        """The sweep must go on to the other sessions."""
        return False
