"""How the end of a turn is stored, and how it reads to a caller."""

from runtime.errors import (
    ClosedError,
    ModelError,
    OverloadedError,
    SessionRuntimeError,
    TurnCancelledError,
)
from runtime.metering.quotas import stored_quota_error
from runtime.validation import mend_surrogates
from runtime.values.messages import Reply, TurnStatus
from runtime.values.records import Failure, TurnRecord


def to_failure(error: Exception) -> Failure:
    if isinstance(error, ModelError):
        return Failure(mend_surrogates(str(error)), error.kind, error.retryable)
    if isinstance(error, SessionRuntimeError):
        return Failure(mend_surrogates(str(error)), retryable=isinstance(error, OverloadedError))
    # The host's own error may hold a secret, and a transcript is shown to users.
    return Failure(f"The turn failed with {type(error).__name__}.")


def deleted() -> TurnCancelledError:
    return TurnCancelledError("The turn was cancelled, because its session was deleted.")


def interrupted() -> ClosedError:
    return ClosedError(
        "The turn was interrupted: the runtime that ran it closed, died or lost its storage. "
        "Its question is stored. Send it again, with the same request_id if it had one."
    )


def left_open() -> ClosedError:
    return ClosedError(
        "The runtime is closing, but the turn is still open and will go on in another. "
        "Attach to it there by its number, or send it again with the same request_id."
    )


def to_outcome(turn: TurnRecord, text: str) -> Reply | Exception | None:
    """What a turn that has ended gives by itself. `text` is its last reply."""
    if turn.status is TurnStatus.MERGED:
        return None
    if turn.status is TurnStatus.COMPLETED:
        return Reply(text, turn.finish_reason or "stop", turn.usage, turn.number)
    if turn.status is TurnStatus.CANCELLED:
        usual = "The turn was cancelled. Its text so far is in the history."
        return TurnCancelledError(turn.failure.message if turn.failure else usual)
    if turn.failure is None:
        return interrupted()
    message, kind, retryable = turn.failure
    if turn.status is TurnStatus.INTERRUPTED:
        return ClosedError(message)
    if kind is None:
        other = OverloadedError if retryable else SessionRuntimeError
        return stored_quota_error(message) or other(message)
    return ModelError(message, kind=kind, retryable=retryable)
