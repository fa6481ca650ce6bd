"""What the scheduler knows of one tenant or endpoint while it is present."""

from math import inf

from runtime.pool.rates import Backoff, Pace
from runtime.values.limits import RateLimit
from runtime.values.model import Endpoint


class Meter:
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
        self.backoff: Backoff | None = None
        self.running = self.waiting = self.started = self.throttled = 0
        self.in_flight = 0  # The model calls among `running`.
        self.waited = 0.0
        # The endpoint for which a tenant keeps its next model call, and how long. See line.py.
        self.kept_for: Meter | None = None
        self.kept_until = -inf

    def set_limit(self, limit: RateLimit) -> None:
        if self.pace is None:
            self.pace = Pace(limit)
        else:
            self.pace.limit = limit

    def keep(self, endpoint: "Meter | None", until: float = -inf) -> None:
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
