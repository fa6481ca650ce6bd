"""Whether a failed model call is made again, and after how long.

A turn's call and an `llm_task` both follow these rules. Each releases its slot, waits for the delay
that `Retries` gives, and then queues for a slot again.
"""

import random

from runtime.errors import ErrorKind, ModelError

_FIRST_DELAY = 0.5
_MAX_DELAY = 8.0
_MAX_RETRY_AFTER = 120.0
# One call may get this many 429s that do not count as retries. See `Retries.next_delay`.
_MAX_UNCOUNTED = 20


class Retries:
    """Counts the failed attempts of one model call, and decides whether to make another."""

    __slots__ = ("_counted", "_max_retries", "_uncounted")

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._counted = self._uncounted = 0

    def next_delay(self, error: ModelError, *, others_succeeded: bool = False) -> float | None:
        """Count a failure. Return the seconds to wait before queuing again, or None to give up.

        `others_succeeded` says that other calls to the endpoint have succeeded since this one
        began. A 429 then means that the server is busy and not broken, so it uses up no retry.
        """
        delay = retry_delay(error, self._counted, self._max_retries, random.random())
        if delay is None:
            return None
        throttled = error.kind is ErrorKind.RATE_LIMIT
        if throttled and others_succeeded and self._uncounted < _MAX_UNCOUNTED:
            self._uncounted += 1
        else:
            self._counted += 1
        # After a 429 the scheduler has paused the endpoint, so the call waits in its queue instead.
        return 0 if throttled else delay


def retry_delay(error: ModelError, retries: int, max_retries: int, jitter: float) -> float | None:
    """Return the seconds to wait after `retries` earlier retries, or None to give up.

    The server's `Retry-After` comes first. Without one, the delay doubles with each retry, and
    `jitter`, which is between 0 and 1, shortens it by up to a quarter.
    """
    if not error.retryable or retries >= max_retries:
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= _MAX_RETRY_AFTER else None
    return min(_FIRST_DELAY * 2.0 ** min(retries, 10), _MAX_DELAY) * (1 - jitter / 4)
