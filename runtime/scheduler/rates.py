"""When a tenant or an endpoint may start its next model call.

A rate is kept as a time. Each call costs some seconds, and the next may start once those have
passed. `Pace` does this for a configured `RateLimit`, and `AdaptivePace` for the rate that is
learned from 429s. A `Limiter` combines both with the cap on calls in flight.

storage/redis/sidecar.lua repeats the arithmetic of `Pace` for limits that processes share.
"""

from math import inf

from runtime.errors import ErrorKind, ModelError
from runtime.validation import utf8_size
from runtime.values.limits import RateLimit
from runtime.values.model import Completion, Endpoint, LlmCall, Model

# Calls reach the server less evenly than they leave, so the pace stays a little under its limit.
_MINUTE = 60 * 1.04
# Timers fire late. A call that starts up to this many seconds late does not delay the next one, or
# a high rate would never be reached.
_CATCH_UP = 0.01

_LONGEST_PAUSE = 120.0
_FIRST_DEFAULT_PAUSE, _LONGEST_DEFAULT_PAUSE = 1.0, 30.0
# These rates are in calls a second. Below the lowest, only the pauses slow the calls further. At
# the highest, the endpoint has recovered and is no longer paced.
_LOWEST_RATE, _FIRST_RATE, _HIGHEST_RATE = 0.1, 4.0, 5000.0
# While a server refuses every call, the rate falls no lower than this. A lower one would not be
# accepted either, and would only delay the errors.
_LOWEST_RATE_WITHOUT_SUCCESS = 1.0
# For this long after a pause, the rate that caused it is taken to be still too high.
_REMEMBER_429_FOR = 30.0


def estimate_tokens(model: Model, call: LlmCall) -> int:
    """Return the tokens to charge for a call until the server reports what it used."""
    return utf8_size(call.text) // 3 + (model.max_tokens or 0)


def used_tokens(completion: Completion) -> int:
    """Return the tokens that the server reported for a call, which are 0 if it reported none."""
    return completion.usage.input_tokens + completion.usage.output_tokens


def pauses_endpoint(error: ModelError) -> bool:
    """Whether the error is a 429 that waiting can cure."""
    return error.kind is ErrorKind.RATE_LIMIT and error.retryable


def has_caps(limit: RateLimit) -> bool:
    """Whether any of the limit's three caps is set."""
    return bool(limit.max_in_flight or limit.requests_per_minute or limit.tokens_per_minute)


def _rates(limit: RateLimit) -> tuple[float | None, float | None]:
    return limit.requests_per_minute, limit.tokens_per_minute


def request_seconds(limit: RateLimit) -> float:
    """Return how long one call delays the next, under `requests_per_minute`."""
    return _MINUTE / limit.requests_per_minute if limit.requests_per_minute else 0.0


def token_seconds(limit: RateLimit, tokens: int) -> float:
    """Return how long a call of this size delays the next, under `tokens_per_minute`."""
    budget = limit.tokens_per_minute
    if not budget or not tokens:
        return 0.0
    # A server admits only whole calls in a minute. If each takes 30% of the budget, three fit, so
    # each must cost a third of the minute.
    return _MINUTE / (budget // tokens or budget / tokens)


def pause_after_429(retry_after: float | None) -> float:
    """Return how long other processes pause after a 429. They know of no earlier ones."""
    if retry_after is None or not retry_after >= 0:
        return _FIRST_DEFAULT_PAUSE
    return min(retry_after, _LONGEST_PAUSE)


class Pace:
    """Spaces calls evenly, to meet a `RateLimit`. The next call may start at `ready_at`.

    A call starts once the cost of earlier calls has passed, and its own cost delays only the next.
    So a large call is never overtaken by small ones, and is never too large to run.
    """

    __slots__ = ("_credit", "_requests_paid_at", "_tokens_paid_at", "limit", "ready_at")

    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        self.ready_at = self._requests_paid_at = self._tokens_paid_at = -inf
        self._credit = 0.0

    def charge(self, tokens: int, now: float) -> None:
        """Charge for a call that starts now, with an estimate of its tokens."""
        if rate := self.limit.requests_per_minute:
            self._requests_paid_at = max(self._requests_paid_at, now - _CATCH_UP) + _MINUTE / rate
        self._charge_tokens(self._seconds(tokens), now)

    def correct(self, charged: int, used: int, now: float) -> None:
        """Replace the `charged` estimate of a call's tokens with what it `used`."""
        estimate = self._seconds(charged)
        refund = estimate - self._seconds(used)
        if refund <= 0:
            self._charge_tokens(-refund, now)
            return
        # Refund first the time that has not yet passed. The rest becomes credit for later calls, or
        # generous estimates would waste most of the budget. The credit is capped at the cost of one
        # call, so that it cannot add up to a burst.
        unpaid = min(refund, max(self._tokens_paid_at - now, 0.0))
        self._tokens_paid_at -= unpaid
        self._credit = max(self._credit, min(self._credit + refund - unpaid, estimate))
        self.ready_at = max(self._requests_paid_at, self._tokens_paid_at)

    def _charge_tokens(self, seconds: float, now: float) -> None:
        covered = min(seconds, self._credit)
        self._credit -= covered
        if seconds > covered:
            self._tokens_paid_at = max(self._tokens_paid_at, now - _CATCH_UP) + seconds - covered
        self.ready_at = max(self._requests_paid_at, self._tokens_paid_at)

    def _seconds(self, tokens: int) -> float:
        return token_seconds(self.limit, tokens)


class AdaptivePace:
    """Pauses an endpoint that answered 429, and then searches for a rate that it accepts.

    Each success raises the rate, and each new 429 halves it. The next call may start at `ready_at`,
    and after `expires_at` an endpoint with no work can forget this object.

    It controls calls a second, and not calls in flight. Servers count requests, and a cap that grew
    by one for each finished call would take minutes to recover when replies are long.
    """

    __slots__ = (
        "_accepted",
        "_cut_at",
        "_default_pause",
        "_longest_pause",
        "_rate",
        "_slow_growth_until",
        "expires_at",
        "ready_at",
    )

    def __init__(self) -> None:
        self.ready_at = self.expires_at = self._cut_at = self._slow_growth_until = -inf
        self._rate = inf
        self._longest_pause = 0.0
        self._default_pause = _FIRST_DEFAULT_PAUSE
        self._accepted = False  # Whether a call has succeeded since the last cut.

    @property
    def recovered(self) -> bool:
        """Whether the rate is so high that the endpoint needs no pacing."""
        return self._rate >= _HIGHEST_RATE

    def charge(self, now: float) -> None:
        """Charge for a call that starts now."""
        self.ready_at = max(self.ready_at, now - _CATCH_UP) + 1 / self._rate

    def throttled(self, retry_after: float | None, started_at: float, now: float) -> None:
        """Pause and slow down, because the call that began at `started_at` got a 429."""
        # Calls that were in flight together are refused together. Cut the rate only for a call that
        # started after the last cut.
        if started_at > self._cut_at:
            if self.recovered:
                self._rate = _FIRST_RATE
            else:
                lowest = (
                    _LOWEST_RATE
                    if self._accepted
                    else min(self._rate, _LOWEST_RATE_WITHOUT_SUCCESS)
                )
                self._rate = max(self._rate / 2, lowest)
                self._slow_growth_until = inf
                doubled = min(self._default_pause * 2, _LONGEST_DEFAULT_PAUSE)
                self._default_pause = _FIRST_DEFAULT_PAUSE if self._accepted else doubled
            self._cut_at, self._accepted = now, False
        pause = self._default_pause if retry_after is None else min(retry_after, _LONGEST_PAUSE)
        self.ready_at = max(self.ready_at, now + pause)
        self.expires_at = self.ready_at + _REMEMBER_429_FOR
        self._longest_pause = max(self._longest_pause, pause)
        if self._slow_growth_until > now:
            # The shorter the pauses, the sooner the rate may grow quickly again: another 429 then
            # costs less than slow growth does.
            self._slow_growth_until = self.ready_at + _REMEMBER_429_FOR * min(
                self._longest_pause, 1.0
            )

    def succeeded(self, started_at: float, now: float) -> None:
        """Speed up, because the call that began at `started_at` succeeded."""
        self._accepted = True
        if started_at > self._cut_at:
            step = 0.1 if now < self._slow_growth_until else 1.0
            self._rate += step * min(self._rate / 2, 1.0)


class Limiter:
    """Counts one tenant's or one endpoint's work, and says when its limits admit a model call.

    A limiter is *open* when they do. `key` is the tenant's name, or the `Endpoint`.
    """

    __slots__ = (
        "adaptive_pace",
        "in_flight",
        "is_held",
        "key",
        "pace",
        "reserved_for",
        "reserved_until",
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
        # Whether this tenant's model calls wait for its limits to be looked up.
        self.is_held = False
        self.pace = None if limit is None else Pace(limit)
        self.adaptive_pace: AdaptivePace | None = None
        self.running = self.waiting = self.started = self.throttled = 0
        self.in_flight = 0  # The model calls among `running`.
        self.waited = 0.0
        # A tenant can reserve its next model call for one endpoint. See fair_queue.py.
        self.reserved_for: Limiter | None = None
        self.reserved_until = -inf

    def set_limit(self, limit: RateLimit) -> None:
        """Apply a new limit to later calls. What earlier calls were charged still counts."""
        if self.pace is None:
            self.pace = Pace(limit)
        else:
            self.pace.limit = limit

    def change_plan(self, limit: RateLimit | None, weight: float) -> None:
        """Apply a tenant's new limits at once. What it owed under other rates is forgiven."""
        self.weight = weight
        if limit is None or self.pace is None or _rates(limit) != _rates(self.pace.limit):
            self.pace = None if limit is None else Pace(limit)
        else:
            self.pace.limit = limit

    def reserve(self, endpoint: "Limiter | None", until: float = -inf) -> None:
        """Reserve this tenant's next model call for `endpoint`. None ends the reservation."""
        self.reserved_for, self.reserved_until = endpoint, until

    def opens_at(self) -> float:
        """Return when a model call may start. Infinity means only after another has ended."""
        if self.is_held:
            return inf
        at = -inf if self.adaptive_pace is None else self.adaptive_pace.ready_at
        if self.pace is None:
            return at
        cap = self.pace.limit.max_in_flight
        return inf if cap and self.in_flight >= cap else max(at, self.pace.ready_at)

    def expires_at(self) -> float:
        """Return when a limiter with no work can be dropped without losing anything."""
        at = self.opens_at()
        return at if self.adaptive_pace is None else max(at, self.adaptive_pace.expires_at)

    def start_call(self, tokens: int, now: float) -> None:
        """Charge for a model call that starts now."""
        self.in_flight += 1
        if self.pace is not None:
            self.pace.charge(tokens, now)
        if self.adaptive_pace is not None:
            self.adaptive_pace.charge(now)
