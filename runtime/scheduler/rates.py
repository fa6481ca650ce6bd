"""When a tenant or an endpoint may start its next model call."""

from math import inf

from runtime.values.limits import RateLimit
from runtime.values.model import Endpoint

# Calls reach the server less evenly than they leave, so the pace stays a little under its limit.
_MINUTE = 60 * 1.04
# Timers fire late. Making up this many seconds keeps a high rate from falling short.
_CATCH_UP = 0.01

_LONGEST_PAUSE = 120.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 30.0
# In calls a second. Pauses do the work below the lowest, and pacing ends at the highest.
_LOWEST_RATE, _FIRST_RATE, _HIGHEST_RATE = 0.1, 4.0, 5000.0
# A server that refuses everything has no rate to find. Slowing further would only delay the errors.
_LOWEST_BLIND_RATE = 1.0
# For this long after a pause, the rate that caused it is taken to be still too high.
_MEMORY = 30.0


def request_seconds(limit: RateLimit) -> float:
    """How long one call delays the next."""
    return _MINUTE / limit.requests_per_minute if limit.requests_per_minute else 0.0


def token_seconds(limit: RateLimit, tokens: int) -> float:
    budget = limit.tokens_per_minute
    if not budget or not tokens:
        return 0.0
    # A server's window admits whole calls: three, not three and a third, of 30% each.
    return _MINUTE / (budget // tokens or budget / tokens)


def pause_after_429(retry_after: float | None) -> float:
    """The pause for those who know nothing else of the endpoint."""
    if retry_after is None or not retry_after >= 0:
        return _FIRST_BACKOFF
    return min(retry_after, _LONGEST_PAUSE)


class Pace:
    """Spaces calls evenly, to meet a `RateLimit`.

    A call starts once those before it are paid for, and its own cost delays the next. Size so has
    no bearing on whether a call may start: a big one is never overtaken, nor too big to run.
    """

    __slots__ = ("_credit", "_requests_paid", "_tokens_paid", "limit", "ready_at")

    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        self.ready_at = self._requests_paid = self._tokens_paid = -inf
        self._credit = 0.0

    def charge(self, tokens: int, now: float) -> None:
        if rate := self.limit.requests_per_minute:
            self._requests_paid = max(self._requests_paid, now - _CATCH_UP) + _MINUTE / rate
        self._owe(self._seconds(tokens), now)

    def correct(self, charged: int, used: int, now: float) -> None:
        estimate = self._seconds(charged)
        refund = estimate - self._seconds(used)
        if refund <= 0:
            self._owe(-refund, now)
            return
        # Time already waited becomes credit, or generous estimates would waste most of the
        # budget. It is capped at one call, so it never adds up to a burst.
        unpaid = min(refund, max(self._tokens_paid - now, 0.0))
        self._tokens_paid -= unpaid
        self._credit = max(self._credit, min(self._credit + refund - unpaid, estimate))
        self.ready_at = max(self._requests_paid, self._tokens_paid)

    def _owe(self, seconds: float, now: float) -> None:
        covered = min(seconds, self._credit)
        self._credit -= covered
        if seconds > covered:
            self._tokens_paid = max(self._tokens_paid, now - _CATCH_UP) + seconds - covered
        self.ready_at = max(self._requests_paid, self._tokens_paid)

    def _seconds(self, tokens: int) -> float:
        return token_seconds(self.limit, tokens)


class AdaptivePace:
    """Pauses an endpoint that answered 429, then feels for the rate that it accepts.

    It steers calls a second, not calls in flight: servers count requests, and a window that grew
    once a round trip would take minutes to reopen for long streams.
    """

    __slots__ = (
        "_accepted",
        "_backoff",
        "_careful_until",
        "_cut_at",
        "_longest_pause",
        "_rate",
        "expires_at",
        "ready_at",
    )

    def __init__(self) -> None:
        self.ready_at = self.expires_at = self._cut_at = self._careful_until = -inf
        self._rate = inf
        self._longest_pause = 0.0
        self._backoff = _FIRST_BACKOFF
        self._accepted = False  # Whether a call has succeeded since the last cut.

    @property
    def recovered(self) -> bool:
        return self._rate >= _HIGHEST_RATE

    def charge(self, now: float) -> None:
        self.ready_at = max(self.ready_at, now - _CATCH_UP) + 1 / self._rate

    def throttled(self, retry_after: float | None, started_at: float, now: float) -> None:
        # Calls that were in flight together are refused together, which is one signal.
        if started_at > self._cut_at:
            if self.recovered:
                self._rate = _FIRST_RATE
            else:
                lowest = _LOWEST_RATE if self._accepted else min(self._rate, _LOWEST_BLIND_RATE)
                self._rate = max(self._rate / 2, lowest)
                self._careful_until = inf
                doubled = min(self._backoff * 2, _LONGEST_BACKOFF)
                self._backoff = _FIRST_BACKOFF if self._accepted else doubled
            self._cut_at, self._accepted = now, False
        pause = self._backoff if retry_after is None else min(retry_after, _LONGEST_PAUSE)
        self.ready_at = max(self.ready_at, now + pause)
        self.expires_at = self.ready_at + _MEMORY
        self._longest_pause = max(self._longest_pause, pause)
        if self._careful_until > now:
            # Where 429s cost next to no pause, it is cheaper to meet another than to creep.
            self._careful_until = self.ready_at + _MEMORY * min(self._longest_pause, 1.0)

    def succeeded(self, started_at: float, now: float) -> None:
        self._accepted = True
        if started_at > self._cut_at:
            step = 0.1 if now < self._careful_until else 1.0
            self._rate += step * min(self._rate / 2, 1.0)


class Limiter:
    """Counts a tenant's or an endpoint's work, and says when its limits admit a model call."""

    __slots__ = (
        "backoff",
        "in_flight",
        "kept_for",
        "kept_until",
        "key",
        "pace",
        "running",
        "started",
        "throttled",
        "waited",
        "waiting",
        "weight",
    )

    def __init__(self, key: str | Endpoint, limit: RateLimit | None, weight: float = 1.0) -> None:
        self.key = key
        self.weight = weight
        self.pace = None if limit is None else Pace(limit)
        self.backoff: AdaptivePace | None = None
        self.running = self.waiting = self.started = self.throttled = 0
        self.in_flight = 0  # The model calls among `running`.
        self.waited = 0.0
        # The endpoint for which a tenant keeps its next model call, and how long. See line.py.
        self.kept_for: Limiter | None = None
        self.kept_until = -inf

    def set_limit(self, limit: RateLimit) -> None:
        if self.pace is None:
            self.pace = Pace(limit)
        else:
            self.pace.limit = limit

    def keep(self, endpoint: "Limiter | None", until: float = -inf) -> None:
        self.kept_for, self.kept_until = endpoint, until

    def opens_at(self) -> float:
        """When a model call may start. Infinity means only after one has ended."""
        at = -inf if self.backoff is None else self.backoff.ready_at
        if self.pace is None:
            return at
        cap = self.pace.limit.max_in_flight
        return inf if cap and self.in_flight >= cap else max(at, self.pace.ready_at)

    def expires_at(self) -> float:
        """When an unused meter has nothing left to remember."""
        at = self.opens_at()
        return at if self.backoff is None else max(at, self.backoff.expires_at)

    def start_call(self, tokens: int, now: float) -> None:
        self.in_flight += 1
        if self.pace is not None:
            self.pace.charge(tokens, now)
        if self.backoff is not None:
            self.backoff.charge(now)
