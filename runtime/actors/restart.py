"""Whether a crashed actor starts again, and when."""

from pydantic import NonNegativeInt, PositiveFloat

from runtime.validation import ValidatedModel


class RestartPolicy(ValidatedModel):
    """How a supervisor restarts an actor that crashes. Pass it to `Supervisor.spawn`.

    The wait before a restart begins at `backoff` and doubles with each consecutive crash.
    """

    max_restarts: NonNegativeInt | None = 5
    """The consecutive restarts after which the supervisor gives up. With None it never does."""
    backoff: PositiveFloat = 0.1
    """The seconds to wait before the first restart."""
    max_backoff: PositiveFloat = 30.0
    """The longest wait, in seconds."""
    reset_after: PositiveFloat = 60.0
    """An instance that lives for this many seconds resets the count and the wait."""


class RestartBackoff:
    """Counts one actor's consecutive crashes, and applies its policy."""

    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._restarts = 0
        self._delay = policy.backoff

    def after_crash(self, lived: float) -> float | None:
        """Return the seconds to wait, or None to give up. `lived` is the crashed instance's age."""
        policy = self._policy
        if lived >= policy.reset_after:
            self._restarts, self._delay = 0, policy.backoff
        if self._restarts == policy.max_restarts:
            return None
        delay = min(self._delay, policy.max_backoff)
        self._restarts, self._delay = self._restarts + 1, delay * 2
        return delay
