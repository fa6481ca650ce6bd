"""Decide when to give up on a connection whose server says nothing.

TCP cannot tell: a proxy or a frozen host goes on acknowledging what it is sent. A fixed time-out
cannot tell either, since a migration or a large delete is silent too. So after a long silence we
ask the server, on a new connection, whether it is still running our statement.
"""

import math
from collections.abc import Callable

from runtime.errors import InvalidInputError

# Longer than a wait for a lock, so that one never depends on the server's being asked.
SILENCE = 20.0
# The longest silence of a statement that the server is still running, as it is on a stuck disk.
STATEMENT_DEADLINE = 60.0
MIGRATION_DEADLINE = 3600.0


def take_deadline(options: dict[str, str]) -> float:
    """Remove `statement_deadline` from a URL's options, and return it or its default."""
    try:
        seconds = float(options.pop("statement_deadline", STATEMENT_DEADLINE))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InvalidInputError("statement_deadline must be a number of seconds, above 0.")
    return seconds


class Patience:
    """One connection's silences. The thread that waits on the connection reports them.

    `is_running` asks the server about this connection. It returns False if it gets no answer.
    """

    def __init__(self, deadline: float, is_running: Callable[[], bool]) -> None:
        self.deadline = deadline
        self._is_running = is_running
        self._silent_since: float | None = None
        self._ask_at = 0.0
        self._is_lost = False

    def note_progress(self) -> None:
        self._silent_since = None

    def note_silence(self, now: float) -> None:
        """Raise `TimeoutError` if it is time to give up. Call it at least once a second."""
        if self._silent_since is None:
            self._silent_since, self._ask_at, self._is_lost = now, now + SILENCE, False
        elif self._is_lost or now - self._silent_since >= self.deadline:
            raise TimeoutError(f"no answer came for {now - self._silent_since:.0f} s")
        elif now >= self._ask_at:
            # We give up only at the next call, since the answer may have come while we asked.
            self._is_lost = not self._is_running()
            self._ask_at = now + SILENCE
