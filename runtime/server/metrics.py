"""Prometheus metrics. No label holds a user or a conversation, and tenants are capped."""

import os
import time
from collections import Counter as Tally
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
from anyio import current_time
from anyio.abc import TaskStatus
from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from runtime import (
    Call,
    CallObservation,
    CallOutcome,
    InvalidInputError,
    Limits,
    ModelError,
    Observation,
    Operation,
    Outcome,
    Runtime,
    SessionRuntimeError,
    Statistics,
    TurnStatus,
)
from runtime.server.errors import to_api_error
from runtime.server.figures import Family, Figures, Place, add_up

_PREFIX = "session_runtime"
_OTHER = "(other)"
_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_RECENT_SECONDS = 60
_RECENT_SAMPLES = 2000
_MAX_NAMES = 100
# Seconds between a worker's writes of its figures.
_SHARE_INTERVAL = 0.5

_T = TypeVar("_T")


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
        return [seconds for at, seconds in self._samples if at > oldest]


class _Stopwatch:
    def __init__(self, report: Callable[["_Stopwatch", Outcome], None]) -> None:
        self.began = current_time()
        self.first_text_at: float | None = None
        self._report = report

    def first_text(self) -> None:
        self.first_text_at = current_time()

    def end(self, outcome: Outcome) -> None:
        self._report(self, outcome)


class _CallTimer:
    def __init__(self, report: Callable[[float, CallOutcome], None]) -> None:
        self._began = current_time()
        self._report = report

    def end(self, outcome: CallOutcome) -> None:
        self._report(current_time() - self._began, outcome)


class _Labels:
    """The first few values get a label each. None is taken back, or a counter would lose counts."""

    def __init__(self, most: int) -> None:
        self.known: set[str] = set()
        self._most = most

    def __call__(self, value: str) -> str:
        if len(self.known) < self._most:
            self.known.add(value)
        return value if value in self.known else _OTHER


class Metrics:
    """An observer that keeps Prometheus metrics of turns, calls, errors, tokens and latency.

    Give it to `ChatApi(observers=...)` to collect them, and to `operator_router` to serve them.

    The first `max_tenants` tenants that it meets get a label each. The rest share "(other)".
    Workers that share a port must be given the same `folder`, and each then answers for them all.
    """

    def __init__(
        self, *, max_tenants: int = 100, folder: str | os.PathLike[str] | None = None
    ) -> None:
        if type(max_tenants) is not int or max_tenants < 0:
            raise InvalidInputError("max_tenants must be a whole number, 0 or more.")
        if folder is not None and not (folder and isinstance(folder, str | os.PathLike)):
            raise InvalidInputError("folder must be the path of a folder that the workers share.")
        self._folder = None if folder is None else Path(folder)
        self._place: Place | None = None
        self._place_lock: anyio.Lock
        self._tenant = _Labels(max_tenants)
        self._name = {kind: _Labels(_MAX_NAMES) for kind in ("route", "model", "tool")}
        self._count_from_zero()

    def _count_from_zero(self) -> None:
        counter = partial(Counter, namespace=_PREFIX, registry=None)
        self._turns = counter("turns", "Turns and stateless calls.", ["tenant", "route", "status"])
        self._errors = counter("errors", "Turns that were refused or failed.", ["type"])
        self._refusals = counter("refusals", "Turns that never began.", ["tenant", "reason"])
        self._tokens = counter("tokens", "Tokens of completed turns.", ["tenant", "type"])
        self._first_text = _Latency("first_text_seconds", "From a request to its first text.")
        self._duration = _Latency("turn_seconds", "From a request to its completed reply.")
        self._model_calls = counter(
            "model_calls", "Attempts at model calls.", ["model", "purpose", "status"]
        )
        self._tool_calls = counter("tool_calls", "Runs of tools.", ["tool", "status"])
        self._call_seconds = Histogram(
            "call_seconds",
            "The length of calls.",
            ["kind"],
            _PREFIX,
            registry=None,
            buckets=_BUCKETS,
        )

    def __call__(self, operation: Operation) -> AbstractContextManager[Observation]:
        return nullcontext(_Stopwatch(partial(self._count, operation)))

    def _count(self, operation: Operation, watch: _Stopwatch, end: Outcome) -> None:
        tenant, route = (
            self._tenant(operation.identity.tenant),
            self._name["route"](operation.route),
        )
        status = "repeated" if end.repeat else str(end.status or "refused")
        self._turns.labels(tenant, route, status).inc()
        if end.repeat:
            return
        if end.error is not None and end.status in (None, TurnStatus.FAILED):
            self._errors.labels(error_type(end.error)).inc()
        if end.status is None:
            self._refusals.labels(
                tenant, to_api_error(end.error).code if end.error else "cancelled"
            ).inc()
        is_timed = route != "resumed"  # Its request came at another time.
        if is_timed and watch.first_text_at is not None:
            self._first_text.add(route, watch.began, watch.first_text_at)
        if is_timed and end.reply is not None:
            self._duration.add(route, watch.began, current_time())
        if end.reply is not None:
            self._tokens.labels(tenant, "input").inc(end.reply.usage.input_tokens)
            self._tokens.labels(tenant, "output").inc(end.reply.usage.output_tokens)
            self._tokens.labels(tenant, "cached").inc(end.reply.usage.cached_tokens)

    def observe_call(self, call: Call) -> AbstractContextManager[CallObservation]:
        """Count a model call or a tool call."""
        return nullcontext(_CallTimer(partial(self._count_call, call)))

    def _count_call(self, call: Call, seconds: float, end: CallOutcome) -> None:
        name = self._name[call.kind](call.name)
        if call.kind == "model":
            self._model_calls.labels(name, call.purpose, end.status).inc()
        else:
            self._tool_calls.labels(name, end.status).inc()
        self._call_seconds.labels(call.kind).observe(seconds)

    async def exposition(self, runtime: Runtime) -> bytes:
        """Return the metrics in Prometheus's text format, for a route of your own."""
        return generate_latest(await self._of_all_workers(runtime))

    async def share(
        self, runtime: Runtime, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        """Keep this worker's figures in `folder`, until cancelled. A `ChatApi` runs this itself."""
        if self._folder is None or self._place is not None:
            task_status.started()
            return
        try:
            place = self._place = Place(self._folder)
        except OSError as error:
            raise InvalidInputError(
                f"Metrics cannot use the folder {self._folder}: {error.strerror}."
            ) from None
        for tenant in place.inherited.by_label(f"{_PREFIX}_turns_total", "tenant").keys() - {
            _OTHER
        }:
            self._tenant(tenant)
        lock = self._place_lock = anyio.Lock()
        try:
            place.write(self._own(runtime))
            task_status.started()
            while True:
                await anyio.sleep(_SHARE_INTERVAL)
                async with lock:
                    await _on_thread(place.write, self._own(runtime))
        finally:
            with anyio.CancelScope(shield=True):
                async with lock:
                    place.leave(self._own(runtime).totals())
                    # The folder has our counts now, and a second run must not add them again.
                    self._place = None
                    self._count_from_zero()

    async def _of_all_workers(self, runtime: Runtime) -> Figures:
        if self._place is not None:
            async with self._place_lock:
                if self._place is not None:
                    return await _on_thread(self._place.exchange, self._own(runtime))
        return self._own(runtime)

    def _own(self, runtime: Runtime) -> Figures:
        now = runtime.statistics()
        own = Figures.model_construct(
            at=time.time(),
            workers=1,
            families=[Family.of(each) for each in self._families(now, runtime.limits)],
            running={name: work.running for name, work in now.pool.tenants.items()},
            waiting={name: work.waiting for name, work in now.pool.tenants.items()},
            first_text=self._first_text.recent(),
            duration=self._duration.recent(),
        )
        return (
            add_up([own, self._place.inherited])
            if self._place and self._place.inherited.families
            else own
        )

    def _families(self, now: Statistics, limits: Limits) -> Iterator[Metric]:
        for each in (
            self._turns,
            self._errors,
            self._refusals,
            self._tokens,
            self._model_calls,
            self._tool_calls,
            self._call_seconds,
        ):
            yield from each.collect()
        for latency in (self._first_text, self._duration):
            yield from latency.histogram.collect()
        yield from self._by_tenant(now, "running", "Slots in use.")
        yield from self._by_tenant(now, "waiting", "Work that waits for a slot.")
        for name, text, value in (
            ("open_turns", "Turns that are queued or running.", now.registry.open_turns),
            ("sessions", "Sessions in memory.", now.registry.sessions),
            ("max_concurrency", "Slots for model calls and tasks.", limits.max_concurrency),
            ("max_pending", "The most open turns.", limits.max_pending),
            ("max_sessions", "The most sessions in memory.", limits.max_sessions),
            ("workers", "Server processes that these figures cover.", 1),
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
            totals[self._tenant(tenant)] += getattr(work, field)
        family = GaugeMetricFamily(f"{_PREFIX}_pool_{field}", text, labels=["tenant"])
        for label in sorted({*self._tenant.known, _OTHER}):
            family.add_metric([label], totals[label])
        yield family


async def _on_thread(work: Callable[[Figures], _T], figures: Figures) -> _T:
    # Not on the default limiter, which the host's threads may have filled.
    return await anyio.to_thread.run_sync(work, figures, limiter=anyio.CapacityLimiter(1))
