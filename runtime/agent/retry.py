"""Whether a failed model call is made again, and after how long."""

from runtime.errors import ModelError

FIRST_DELAY = 0.5
MAX_DELAY = 8.0
MAX_HINT = 120.0
# The 429s that do not count as retries, because other calls to the endpoint were succeeding.
MAX_EXCUSED = 20


def retry_delay(error: ModelError, retries: int, max_retries: int, jitter: float) -> float | None:
    """Return the seconds to wait, or None to give up. `jitter` is between 0 and 1."""
    if not error.retryable or retries >= max_retries:
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= MAX_HINT else None
    return min(FIRST_DELAY * 2.0 ** min(retries, 10), MAX_DELAY) * (1 - jitter / 4)
