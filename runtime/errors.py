"""Every error that the runtime raises.

SessionRuntimeError
├── InvalidInputError     the caller's input is wrong; nothing was stored
├── OverloadedError       the runtime or the tenant is at a limit; nothing was stored
│   └── QuotaExceededError   the tenant or the user has used up its tokens
├── SessionBusyError      the session is at its limit; nothing was stored
├── ConflictError         the request contradicts what is stored
├── NotAllowedError       a user tried to decide on a call that is the host's
├── NotFoundError         no such session or turn in this scope
├── TurnCancelledError    someone cancelled the turn, or deleted its session
├── ClosedError           the runtime closed, or the one that ran the turn died
├── OutcomeUnknownError   a handler's step started before, and has no result
├── WrongThreadError      a handle was used outside the runtime's thread
├── TaskError             a task's process died (in `pool.errors`, as is TaskCancelledError)
├── StorageError          the database failed
└── ModelError            the model server failed or refused; see `kind`
"""

from enum import StrEnum
from functools import partial
from typing import Any


class SessionRuntimeError(Exception):
    """The root of the runtime's errors."""


class InvalidInputError(SessionRuntimeError, ValueError):
    """An argument is malformed or past a limit."""


class OverloadedError(SessionRuntimeError):
    """There is no room for more work. Try again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class QuotaExceededError(OverloadedError):
    """The tenant or the user has used up its `Quota`, which renews in `retry_after` seconds."""


class SessionBusyError(SessionRuntimeError):
    """The session cannot take another turn until an open one ends."""


class ConflictError(SessionRuntimeError):
    """The request contradicts what is stored."""


class NotAllowedError(SessionRuntimeError):
    """A user tried to decide on a call that only the host can decide on."""


class NotFoundError(SessionRuntimeError, LookupError):
    """The scope has no such session or turn."""


class TurnCancelledError(SessionRuntimeError):
    """The turn was cancelled before it had a whole reply."""


class ClosedError(SessionRuntimeError):
    """The runtime is closed, or the one that ran the turn stopped before it ended."""

    def __init__(
        self, message: str = "The runtime is closed. Use it inside `async with open_runtime()`."
    ) -> None:
        super().__init__(message)


class OutcomeUnknownError(SessionRuntimeError):
    """A step started and has no result, so it may or may not have taken effect."""


class WrongThreadError(SessionRuntimeError, RuntimeError):
    """The runtime was used from a thread other than the one that opened it."""


class StorageError(SessionRuntimeError):
    """The database could not be opened, read or written."""


class ErrorKind(StrEnum):
    RATE_LIMIT = "rate_limit"
    QUOTA = "quota"
    AUTH = "auth"
    CONTEXT_LENGTH = "context_length"
    CONTENT_FILTER = "content_filter"
    BAD_REQUEST = "bad_request"
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    INCOMPLETE = "incomplete"


_TRANSIENT = {ErrorKind.RATE_LIMIT, ErrorKind.UNAVAILABLE, ErrorKind.TIMEOUT, ErrorKind.INCOMPLETE}
_REFUSALS = {ErrorKind.CONTEXT_LENGTH, ErrorKind.BAD_REQUEST}


class ModelError(SessionRuntimeError):
    """A model call failed.

    `retryable` says whether the same request may succeed later; by default it follows from
    `kind`. `retry_after` is the server's hint in seconds, and `status` its HTTP status.
    `may_be_history` says whether the request may succeed with less history. By default it is true
    of `context_length` and `bad_request`.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: ErrorKind | str,
        retryable: bool | None = None,
        retry_after: float | None = None,
        status: int | None = None,
        may_be_history: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = ErrorKind(kind)
        self.retryable = self.kind in _TRANSIENT if retryable is None else retryable
        self.retry_after = retry_after
        self.status = status
        self.may_be_history = self.kind in _REFUSALS if may_be_history is None else may_be_history

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call the class without `kind`.
        return partial(type(self), kind=self.kind), self.args, self.__dict__


def too_long(max_bytes: int) -> ModelError:
    return ModelError(
        f"The reply is longer than {max_bytes} bytes. "
        "Set the model's max_tokens, or raise Limits.max_reply_bytes.",
        kind=ErrorKind.INCOMPLETE,
        retryable=False,
    )
