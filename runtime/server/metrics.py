"""Prometheus metrics. No label holds a user or a conversation, and tenants are capped."""

from collections import Counter as Tally
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from anyio import current_time
from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from runtime import InvalidInputError, ModelError, SessionRuntimeError, Statistics, TurnStatus
from runtime.server.observing import Observation, Operation, Outcome

_PREFIX = "session_runtime"
_OTHER = "(other)"
_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_RECENT_SECONDS = 60
_RECENT_SAMPLES = 2000


def error_type(error: Exception) -> str:
    """Return one of a few fixed labels, and never the error's text, which may quote a message."""
    if isinstance(error, ModelError):
        return str(error.kind)
    ours = (kind for kind in type(error).__mro__ if kind.__module__.startswith("runtime."))
    return next(ours).__name__ if isinstance(error, SessionRuntimeError) else "_OTHER"


class _Latency:
    """A histogram for Prometheus, and the latest samples for the console."""

    def __init__(self, name: str, text: str) -> None:
        self.histogram = Histogram(name, text, ["route"], _PREFIX, registry=None, buckets=_BUCKETS)
        self._samples: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)

    def add(self, route: str, began: float, now: float) -> None:
        self.histogram.labels(route).observe(now - began)
        self._samples.append((now, now - began))

    def recent(self) -> list[float]:
        oldest = current_time() - _RECENT_SECONDS
        return [seconds for time, seconds in self._samples if time > oldest]


class _Stopwatch:
    def __init__(self, report: Callable[["_Stopwatch", Outcome], None]) -> None:
        self.began = current_time()
        self.first_text_at: float | None = None
        self._report = report

    def first_text(self) -> None:
        self.first_text_at = current_time()

    def end(self, outcome: Outcome) -> None:
        self._report(self, outcome)


class Metrics:
    """An observer that keeps Prometheus metrics of turns, errors, tokens and latency.

    Give it to `ChatApi(observers=...)` to collect them, and to `operator_router` to serve them.

    The first `max_tenants` tenants that it meets get a label each. The rest share "(other)".
    """

    def __init__(self, *, max_tenants: int = 100) -> None:
        if type(max_tenants) is not int or max_tenants < 0:
            raise InvalidInputError("max_tenants must be a whole number, 0 or more.")
        self._max_tenants = max_tenants
        self._tenants: set[str] = set()
        self._statuses: Tally[str] = Tally()
        counter = partial(Counter, namespace=_PREFIX, registry=None)
        self._turns = counter("turns", "Turns and stateless calls.", ["tenant", "route", "status"])
        self._errors = counter("errors", "Turns that were refused or failed.", ["type"])
        self._tokens = counter("tokens", "Tokens of completed turns.", ["tenant", "type"])
        self._first_text = _Latency("first_text_seconds", "From a request to its first text.")
        self._duration = _Latency("turn_seconds", "From a request to its completed reply.")

    def __call__(self, operation: Operation) -> AbstractContextManager[Observation]:
        return nullcontext(_Stopwatch(partial(self._count, operation)))

    def _count(self, operation: Operation, watch: _Stopwatch, end: Outcome) -> None:
        tenant, route = self._label(operation.identity.tenant), operation.route
        status = "repeated" if end.repeat else str(end.status or "refused")
        self._turns.labels(tenant, route, status).inc()
        self._statuses[status] += 1
        if end.repeat:
            return
        if end.error is not None and end.status in (None, TurnStatus.FAILED):
            self._errors.labels(error_type(end.error)).inc()
        is_timed = route != "resumed"  # Its request came at another time.
        if is_timed and watch.first_text_at is not None:
            self._first_text.add(route, watch.began, watch.first_text_at)
        if is_timed and end.reply is not None:
            self._duration.add(route, watch.began, current_time())
        if end.reply is not None:
            self._tokens.labels(tenant, "input").inc(end.reply.usage.input_tokens)
            self._tokens.labels(tenant, "output").inc(end.reply.usage.output_tokens)
            self._tokens.labels(tenant, "cached").inc(end.reply.usage.cached_tokens)

    def _label(self, tenant: str) -> str:
        # A label is never taken back, since a counter must not lose what it has counted.
        if len(self._tenants) < self._max_tenants:
            self._tenants.add(tenant)
        return tenant if tenant in self._tenants else _OTHER

    def _families(self, now: Statistics) -> Iterator[Metric]:
        for each in (self._turns, self._errors, self._tokens):
            yield from each.collect()
        for latency in (self._first_text, self._duration):
            yield from latency.histogram.collect()
        yield from self._by_tenant(now, "running", "Slots in use.")
        yield from self._by_tenant(now, "waiting", "Work that waits for a slot.")
        for name, text, value in (
            ("open_turns", "Turns that are queued or running.", now.registry.open_turns),
            ("sessions", "Sessions in memory.", now.registry.sessions),
            ("storage_waiting", "Writes that wait for a commit.", now.storage.waiting),
            ("actors", "Actors that are running.", now.actors.running),
            ("call_workers", "Call workers that are ready.", len(now.workers.pids)),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", text, value)
        for name, text, total in (
            ("pool_started", "Work that got a slot.", now.pool.started),
            ("pool_throttled", "Answers of 429 from models.", now.pool.throttled),
            ("pool_waited_seconds", "Time spent waiting for a slot.", now.pool.waited),
            ("evictions", "Sessions evicted from memory.", now.registry.evictions),
            ("loads", "Turns that read their history from storage.", now.registry.loads),
            ("turns_adopted", "Turns taken over from another run.", now.registry.adopted),
            ("turns_handed_over", "Turns handed over at shutdown.", now.registry.handed_over),
            ("turns_waited", "Waits for a decision that began.", now.registry.waited),
            ("turns_expired", "Turns that got no decision in time.", now.registry.expired),
            ("turns_given_up", "Turns that could not be carried on.", now.registry.given_up),
            ("storage_writes", "Writes done.", now.storage.writes),
            ("storage_commits", "Commits that the writes shared.", now.storage.commits),
            ("storage_failures", "Failures of storage.", now.storage.failures),
            ("actor_crashes", "Crashes of actors.", now.actors.crashes),
            ("call_worker_calls", "Model calls sent to a worker.", now.workers.sent),
            ("call_worker_deaths", "Call workers that died or hung.", now.workers.deaths),
            ("call_worker_cpu_seconds", "CPU time of the call workers.", now.workers.cpu_seconds),
        ):
            yield CounterMetricFamily(f"{_PREFIX}_{name}", text, total)

    def _by_tenant(self, now: Statistics, field: str, text: str) -> Iterator[Metric]:
        totals: Tally[str] = Tally()
        for tenant, work in now.pool.tenants.items():
            totals[self._label(tenant)] += getattr(work, field)
        family = GaugeMetricFamily(f"{_PREFIX}_pool_{field}", text, labels=["tenant"])
        for label in sorted({*self._tenants, _OTHER}):
            family.add_metric([label], totals[label])
        yield family
