"""Whether a crashed actor starts again, and when."""

from pydantic import NonNegativeInt, PositiveFloat

from runtime.validation import Settings


class RestartPolicy(Settings):
    """The wait starts at `backoff` seconds and doubles with each crash in a row.

    An instance that lives for `reset_after` seconds ends the row. After `max_restarts` in a row
    the supervisor gives up; with None it never does.
    """

    max_restarts: NonNegativeInt | None = 5
    backoff: PositiveFloat = 0.1
    max_backoff: PositiveFloat = 30.0
    reset_after: PositiveFloat = 60.0


class Backoff:
    """One actor's row of crashes."""

    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._restarts = 0
        self._delay = policy.backoff

    def after_crash(self, lived: float) -> float | None:
        """The seconds to wait before the next start, or None to give up."""
        policy = self._policy
        if lived >= policy.reset_after:
            self._restarts, self._delay = 0, policy.backoff
        if self._restarts == policy.max_restarts:
            return None
        delay = min(self._delay, policy.max_backoff)
        self._restarts, self._delay = self._restarts + 1, delay * 2
        return delay
