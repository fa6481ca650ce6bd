"""The life of a turn, as changes to a ledger. Every storage runs these same rules."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from runtime.errors import (
    ConflictError,
    NotFoundError,
    OverloadedError,
    SessionBusyError,
    StorageError,
    TurnCancelledError,
)
from runtime.storage.base import Lane, Write, blobs_size, lane_for, message_size, text_size
from runtime.storage.ledger import Ledger
from runtime.values.attachments import Blobs
from runtime.values.messages import (
    NO_USAGE,
    PromptMessage,
    TurnStatus,
    Usage,
    fingerprint,
    may_adopt,
)
from runtime.values.progress import Note, NoteKind
from runtime.values.records import Claim, Failure, Fit, TurnRecord
from runtime.values.replaced import MAX_SPANS

# How many turns past its limit a session may have while their processes are cancelling them.
MAX_INTERRUPTED = 8

_ANSWERED = (TurnStatus.COMPLETED, TurnStatus.MERGED)
_NOT_DECIDED = Failure("The turn was cancelled, because its user wrote again and did not decide.")


class OnBusy(StrEnum):
    QUEUE = "queue"
    REJECT = "reject"
    INTERRUPT = "interrupt"
    MERGE = "merge"


def note_size(note: Note | None) -> int:
    return len(repr(note)) if note else 0


def session_busy(limit: int) -> SessionBusyError:
    return SessionBusyError(
        f"The session already has {limit} open turns. "
        "Wait for one to end, or raise Limits.max_pending_per_session."
    )


class Replacement(NamedTuple):
    """A new turn is to stand in place of turn `first` and all after it."""

    first: int
    # For a question that was read from storage: the session that it was read from.
    session_id: int | None = None
    # If the caller named no turn: the last one at that time. A newer one must not be hidden.
    last_turn: int | None = None

    def check(self, ledger: Ledger) -> None:
        session, first = ledger.session, self.first
        if not session or first > session.last_turn or self.session_id not in (None, session.id):
            raise NotFoundError(f"The session has no turn {first}.")
        if by := session.replaced.by(first):
            raise ConflictError(f"Turn {first} was already replaced. Turn {by} is in its place.")
        if self.last_turn not in (None, session.last_turn):
            raise ConflictError("The session has just got a new turn. Read it, and try again.")
        if len(session.replaced.add(first, session.last_turn + 1).bounds) > 2 * MAX_SPANS:
            raise ConflictError(
                f"The session has replaced turns in {MAX_SPANS} places, which is the most. "
                "Go on in a fork of it, which leaves them behind."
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
    # This process's other runs in the session: those that have a turn, and the oldest that is
    # still asking for one. Runs are numbered in order, so every later one is alive too.
    siblings: Collection[Claim]
    first_asking_run: int
    at: int
    # Both are set for a turn that can resume.
    resume: str | None = None
    options: str | None = None
    blobs: Blobs | None = field(default=None, repr=False, kw_only=True)
    replacement: Replacement | None = field(default=None, kw_only=True)
    # Raised unless the request repeats a turn that is open or completed.
    refusal: OverloadedError | None = field(default=None, kw_only=True)

    @property
    def wanted(self) -> str | None:
        return self.request_id

    @property
    def stored_bytes(self) -> int:
        texts = text_size(self.metadata) + text_size(self.options)
        return message_size(self.question) + texts + blobs_size(self.blobs)

    @property
    def lane(self) -> Lane:
        return lane_for(self.blobs)

    def apply(self, ledger: Ledger) -> TurnRecord:
        self._release_orphans(ledger)
        earlier = self._earlier_request(ledger)
        if earlier and (earlier.status.is_open or earlier.status in _ANSWERED):
            return earlier
        if self.refusal:
            raise self.refusal
        if self.replacement and not earlier:
            self._make_way(ledger, self.replacement)
        else:
            self._make_room(ledger, ledger.open_turns())
        if earlier:
            ledger.revise()
            turn = earlier._replace(failure=None, adopter=None)
        else:
            turn = self._store_question(ledger)
        attempt = earlier.attempt + 1 if earlier else 1
        ledger.put(turn._replace(status=TurnStatus.QUEUED, attempt=attempt, claim=self.claim))
        if self.on_busy is OnBusy.MERGE:
            self._merge_into(ledger, turn.number)
        ledger.advance(self.at)
        turn = ledger.turns[turn.number]
        if self.resume is None:
            return turn
        # An attempt is counted before it runs. A queued turn counts its own when it starts.
        deaths = int(turn.status is TurnStatus.RUNNING)
        return ledger.put(turn._replace(resume=self.resume, options=self.options, deaths=deaths))

    def _release_orphans(self, ledger: Ledger) -> None:
        """A retry straight after a failed commit must not join the turn that it left open.

        This write can itself land late, and `siblings` knows nothing of the runs that began since.
        """
        for turn in ledger.open_turns():
            if (claim := turn.claim) is None or claim.process != self.claim.process:
                continue
            if claim.run < self.first_asking_run and claim not in self.siblings:
                Release(self.key, claim, self.at).apply(ledger)

    def _earlier_request(self, ledger: Ledger) -> TurnRecord | None:
        if (turn := ledger.requested(self.request_id)) is None:
            return None
        used = f"This request_id belongs to turn {turn.number}"
        if not turn.attempt:
            if turn is ledger.last_turn() and self._adopts(turn):
                return None
            raise ConflictError(f"{used}, which was appended. Use a new one.")
        replacement = self.replacement
        # A regeneration that names no turn finds another last question when it is repeated.
        is_of_last = bool(replacement and replacement.last_turn and turn.replaces)
        if replacement and not is_of_last and turn.replaces != replacement.first:
            raise ConflictError(f"{used}, which did not replace that turn. Use a new one.")
        if not is_of_last and turn.fingerprint != fingerprint(self.question):
            raise ConflictError(f"{used}, which has another text. Use a new one.")
        if turn.status is TurnStatus.CANCELLED:
            raise TurnCancelledError(f"{used}, which was cancelled. Use a new one to ask again.")
        broken = turn.status in (TurnStatus.FAILED, TurnStatus.INTERRUPTED)
        if broken and turn is not ledger.last_turn():
            raise ConflictError(
                f"{used}, which did not complete and has later turns. Use a new one."
            )
        return turn

    def _make_way(self, ledger: Ledger, replacement: Replacement) -> None:
        """Cancel the open turns that are replaced. `on_busy` is about the ones before them."""
        replacement.check(ledger)
        assert ledger.session is not None
        replaced = ledger.session.replaced.add(replacement.first, ledger.session.last_turn + 1)
        open_turns = ledger.open_turns()
        if self.on_busy is not OnBusy.INTERRUPT:
            self._make_room(ledger, [turn for turn in open_turns if not replaced.by(turn.number)])
            open_turns = [turn for turn in open_turns if replaced.by(turn.number)]
        self._interrupt(ledger, open_turns)

    def _make_room(self, ledger: Ledger, open_turns: Sequence[TurnRecord]) -> None:
        if self.on_busy is OnBusy.INTERRUPT:
            self._interrupt(ledger, open_turns)
        elif open_turns and self.on_busy is OnBusy.REJECT:
            raise SessionBusyError("The session has an open turn. Wait for it, or let this queue.")
        elif sum(not self._displaces(turn) for turn in open_turns) >= self.max_open:
            raise session_busy(self.max_open)

    def _displaces(self, turn: TurnRecord) -> bool:
        """Whether that open turn gives way to this one, and so leaves room for it."""
        if self.on_busy is not OnBusy.MERGE or turn.cancel_requested:
            return False
        return turn.burst_at is not None or turn.awaits_user

    def _merge_into(self, ledger: Ledger, number: int) -> None:
        """End the turns that give way and have nothing to finish, and tell the others to."""
        displaced = [turn for turn in ledger.open_turns()[:-1] if self._displaces(turn)]
        ledger.put(ledger.turns[number]._replace(burst_at=self.at))
        for turn in reversed(displaced):  # So that none is started just to give way.
            # One with more rows than its question may hold an approved call that has yet to run.
            is_untouched = turn.status is TurnStatus.QUEUED and turn.size == 1
            if turn.burst_at is None:
                end_turn(ledger, turn, TurnStatus.CANCELLED, self.at, failure=_NOT_DECIDED)
            elif is_untouched or turn.awaits_user:
                end_turn(ledger, turn._replace(merged_into=number), TurnStatus.MERGED, self.at)
            else:
                ledger.put(turn._replace(merged_into=number))

    def _interrupt(self, ledger: Ledger, open_turns: Sequence[TurnRecord]) -> None:
        # A queued turn has no text to keep, so it ends here, and interruptions cannot pile up.
        # Another process's is left to it, since that may be of a release which would misreport it.
        ends_here = [
            turn
            for turn in open_turns
            if turn.claim is None
            or (turn.claim.process == self.claim.process and turn.status is TurnStatus.QUEUED)
        ]
        if len(open_turns) - len(ends_here) > self.max_open + MAX_INTERRUPTED:
            raise session_busy(self.max_open)
        for turn in reversed(open_turns):  # So that none is started just to be cancelled.
            if turn in ends_here:
                end_turn(ledger, turn, TurnStatus.CANCELLED, self.at)
            else:
                _cancel(ledger, turn.number, self.at)

    def _adopts(self, last: TurnRecord) -> bool:
        """Two requests with ids of their own are two messages, whatever they say."""
        is_other = self.request_id is not None and last.request_id not in (None, self.request_id)
        if last.attempt or is_other or self.replacement:
            return False
        return may_adopt(self.question, last.fingerprint)

    def _store_question(self, ledger: Ledger) -> TurnRecord:
        last = ledger.last_turn()
        if last and self._adopts(last):
            # Gate 4: a front end saved this question beforehand, so the turn adopts it.
            ledger.revise()
            return last._replace(
                metadata=self.metadata,
                request_id=self.request_id or last.request_id,
                fingerprint=fingerprint(self.question),
            )
        turn = TurnRecord(
            ledger.ensure_session(self.at).last_turn + 1,
            TurnStatus.QUEUED,
            attempt=1,
            request_id=self.request_id,
            fingerprint=None if self.request_id is None else fingerprint(self.question),
        )
        if self.replacement:
            turn = turn._replace(replaces=self.replacement.first)
            ledger.replace(self.replacement.first, turn.number)
        ledger.attach(self.blobs)
        return ledger.add(turn, self.question, self.at, self.metadata)


@dataclass(frozen=True, slots=True)
class AddStep(Write[TurnRecord | None]):
    """Add a message, a note or both to the turn that has `claim`. Return None if none has it.

    It can be written any number of times, since it adds its rows only as rows `seq` and on.
    """

    claim: Claim
    seq: int
    message: PromptMessage | None
    usage: Usage
    at: int
    note: Note | None = None
    blobs: Blobs | None = field(default=None, repr=False, kw_only=True)
    # The values that the body kept since its last write. Their row comes before the others.
    state: Note | None = field(default=None, repr=False, kw_only=True)

    @property
    def stored_bytes(self) -> int:
        notes = note_size(self.note) + note_size(self.state)
        return message_size(self.message) + notes + blobs_size(self.blobs)

    @property
    def lane(self) -> Lane:
        return lane_for(self.blobs)

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        if (turn := ledger.claimed(self.claim)) is None:
            return None
        if turn.size > self.seq:
            return turn
        if turn.size < self.seq:
            raise StorageError("The step before this one has not been stored.")
        turn = ledger.spend(turn, self.usage)
        if self.state is not None:
            turn = ledger.note(turn, *self.state, self.at)
        if self.message is not None:
            ledger.attach(self.blobs)
            turn = ledger.add(turn, self.message, self.at)
        if self.note is not None:
            turn = ledger.note(turn, *self.note, self.at)
        return turn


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
    fit: Fit | None = None
    state: Note | None = field(default=None, repr=False, kw_only=True)

    @property
    def stored_bytes(self) -> int:
        return message_size(self.message) + note_size(self.state)

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        turn = ledger.claimed(self.claim)
        if turn is None:
            return None
        if self.state is not None:
            turn = ledger.note(turn, *self.state, self.at)
        if self.message is not None:
            turn = ledger.add(turn, self.message, self.at)
        turn = ledger.spend(turn, self.usage)
        if self.fit is not None:
            turn = turn._replace(fit=self.fit)
        return end_turn(ledger, turn, self.status, self.at, self.finish_reason, self.failure)


def end_turn(
    ledger: Ledger,
    turn: TurnRecord,
    status: TurnStatus,
    at: int,
    finish_reason: str | None = None,
    failure: Failure | None = None,
) -> TurnRecord:
    if turn.merged_into and status is TurnStatus.INTERRUPTED:
        status, failure = TurnStatus.MERGED, None  # Otherwise no prompt would have its question.
    elif status is TurnStatus.MERGED and not turn.merged_into:
        status = TurnStatus.INTERRUPTED  # A failover has lost the later turn.
    merged_into = turn.merged_into if status is TurnStatus.MERGED else None
    if (later := ledger.turns.get(merged_into or 0)) and later.burst_at and turn.burst_at:
        ledger.put(later._replace(burst_at=min(later.burst_at, turn.burst_at)))
    turn = ledger.put(
        turn._replace(
            status=status,
            claim=None,
            cancel_requested=False,
            refused=turn.refused or (failure is not None and failure.is_refusal),
            finish_reason=finish_reason,
            failure=failure,
            resume=None,
            options=None,
            deaths=0,
            wake_at=None,
            burst_at=None,
            merged_into=merged_into,
            awaits_user=False,
        )
    )
    ledger.advance(at)
    return turn


def suspend_turn(ledger: Ledger, turn: TurnRecord, at: int, *, restart: bool) -> TurnRecord:
    """Leave the turn for adoption. With `restart`, it will go on as a new attempt."""
    if turn.cancel_requested:
        return end_turn(ledger, turn, TurnStatus.CANCELLED, at)
    turn = ledger.put(turn._replace(status=TurnStatus.QUEUED, claim=None))
    if restart:
        turn = ledger.note(turn._replace(attempt=turn.attempt + 1), NoteKind.RESTART, {}, at)
    ledger.advance(at)
    return turn


@dataclass(frozen=True, slots=True)
class Release(Write[TurnRecord | None]):
    """Take a turn from a run that is gone. Suspend it if it can resume, or else end it."""

    claim: Claim
    at: int

    def apply(self, ledger: Ledger) -> TurnRecord | None:
        if (turn := ledger.claimed(self.claim)) is None:
            return None
        if turn.resume is None and not turn.cancel_requested:
            return end_turn(ledger, turn, TurnStatus.INTERRUPTED, self.at)
        return suspend_turn(ledger, turn, self.at, restart=turn.status is TurnStatus.RUNNING)

    def apply_to_damaged(self, ledger: Ledger) -> None:
        """Nothing can be released, and the other sessions of a dead process must not wait."""


@dataclass(frozen=True, slots=True)
class RequestCancel(Write[None]):
    """Cancel a turn that no run of ours has."""

    session_id: int
    number: int
    at: int

    def apply(self, ledger: Ledger) -> None:
        if ledger.session and ledger.session.id == self.session_id:
            _cancel(ledger, self.number, self.at)


def _cancel(ledger: Ledger, number: int, at: int) -> None:
    turn = ledger.turns.get(number)
    if turn and turn.claim:
        # Its own run must end it, since only that run has the text so far.
        ledger.put(turn._replace(cancel_requested=True))
    elif turn and turn.status.is_open:
        end_turn(ledger, turn, TurnStatus.CANCELLED, at)


@dataclass(frozen=True, slots=True)
class Inspect(Write[None]):
    """Change nothing. Its outcome shows the session, in order with this process's writes."""

    def apply(self, ledger: Ledger) -> None:
        return None
