"""A queue of background jobs with at most one job for each key, run by a supervised actor.

The queue is never the record of what must be done. Storage is, and a periodic *sweep* reads it to
find the work that is outstanding. So it is safe to drop a request, which happens when the queue
is full, after too many failures, in a crash, or at shutdown.

A key has a *job* from its first request until nothing more is wanted for it:

    no job -> waiting to start -> running -> no job
                                   ^   |
                                   +---+  once more, if anything arrived during the run

A run never serves a request that arrived after it began, since it may have read storage too early.
All such requests are merged into the one next run. A *demand* is a request whose caller waits for
that run and gets its error.

A job can last long, as when its tenant's rate limit holds it. With `keeps_room`, a tenant gets a
job only while it has fewer than there are places left, and the last tenth of the places go to
tenants that have none. So a few such tenants cannot fill the queue.

After a background run fails, its key *backs off*. That holds no job, so keys that keep failing
cannot fill the queue. The delay doubles from 1 s. Up to 32 s the queue retries by itself, for as
many of a tenant's keys as that tenant may have jobs. Otherwise only a sweep, a new request or a
demand runs the key again. A run that succeeds ends the back-off, and a demand never waits for it.

All runs, retries and sweeps are tasks of one actor's instance. An exception from a run is that
run's failure. An unexpected one from a sweep is a crash: it cancels the runs, and the next instance
begins with a sweep. Requests that arrive while no instance is up wait for the next one.
"""

import logging
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, Never, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

from runtime.actors.ref import ActorRef
from runtime.actors.schedules import Interval
from runtime.actors.supervisor import Supervisor, start_service
from runtime.concurrency.cancellation import contain_cancellation
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, OverloadedError, QuotaExceededError, StorageError
from runtime.values.keys import SessionKey

logger = logging.getLogger("runtime")

_FIRST_DELAY = 1.0
_MAX_RETRY_DELAY = 32.0
_MAX_BACKOFFS = 100_000


class JobRequest(Protocol):
    """What a job is asked to do."""

    @property
    def key(self) -> SessionKey:
        """The session, whose tenant the job counts against."""

    @property
    def job_key(self) -> Hashable:
        """Requests with equal values belong to the same job."""


R = TypeVar("R", bound=JobRequest)


class RunResult(Enum):
    """How a run ended, if it did not raise."""

    DONE = auto()
    TRY_LATER = auto()
    """Back off as after a failure, but log nothing. Another process may be doing the work."""
    NOT_APPLICABLE = auto()
    """This process cannot do the work. Sweeps skip the key for the policy's `max_backoff`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class QueuePolicy:
    max_jobs: int
    max_jobs_of_tenant: int
    sweep_interval: float
    max_backoff: float = 0.0
    """The longest that sweeps skip a failing key. With 0 it is forgotten after its last retry."""
    requests_wait_for_retry: bool = False
    """Whether a request joins a retry that is scheduled, instead of running at once."""
    keeps_room: bool = False
    """Whether tenants with many jobs must leave places for the others."""


@dataclass(slots=True)
class _Run(Generic[R]):
    """The demand is what runs, if there is one. Only the background request is retried."""

    request: R | None = None
    demand: R | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None


@dataclass(slots=True)
class _KeyJob(Generic[R]):
    job_key: Hashable
    tenant: str
    next_run: _Run[R] | None = None


@dataclass(slots=True)
class _KeyBackoff(Generic[R]):
    delay: float
    until: float
    retry: R | None = None


class JobQueue(Generic[R]):
    """Call it only on the loop's thread. It has no actor until it is started or first used.

    `run` does one job's work. `sweep` finds outstanding work in storage, and passes it to `offer`.
    `merge(earlier, later)` combines two requests for one job.
    """

    def __init__(
        self,
        name: str,
        actors: Supervisor,
        policy: QueuePolicy,
        run: Callable[[R], Awaitable[RunResult]],
        sweep: Callable[[], Awaitable[None]] | None,
        merge: Callable[[R, R], R] = lambda earlier, later: later,
    ) -> None:
        self._name = name
        self._actors = actors
        self._policy = policy
        self._run = run
        self._sweep = sweep
        self._merge = merge
        self._actor: ActorRef[Never, None] | None = None
        self._tasks: TaskGroup | None = None
        self._jobs: dict[Hashable, _KeyJob[R]] = {}
        self._jobs_of_tenant: Counter[str] = Counter()
        self._unstarted: deque[_KeyJob[R]] = deque()
        self._job_added = Wakeup()
        self._backoffs: OrderedDict[Hashable, _KeyBackoff[R]] = OrderedDict()
        self._retries_of_tenant: Counter[str] = Counter()
        self._demands = 0
        self._demand_ended = Wakeup()
        self._sweep_wanted = False
        self._sweep_wakeup = Wakeup()

    @property
    def started(self) -> bool:
        return self._actor is not None

    def has_job(self, job_key: Hashable) -> bool:
        return job_key in self._jobs

    def count(self, tenant: str | None = None) -> int:
        """The number of jobs, or of one tenant's."""
        return len(self._jobs) if tenant is None else self._jobs_of_tenant[tenant]

    def start(self) -> None:
        """Start the actor, which sweeps at once. Do nothing if it has started or it is too late."""
        if self._actor is None:
            with suppress(ClosedError):
                self._actor = start_service(self._actors, self._name, self._serve, self._drop_jobs)

    def request(self, request: R) -> None:
        """Ask for a run in the background. If the queue is full or closed, leave it to a sweep."""
        # A run that is under way may succeed and so call off the retry, without having seen this.
        if request.job_key in self._jobs or not self._join_retry(request):
            self._add_request(request)

    async def demand(self, request: R) -> None:
        """Wait for a run that begins after this call, and raise its error if it fails.

        Raise `OverloadedError` if the queue is full. Cancelling ends the wait, but not the run.
        """
        run = self._next_run(request)
        run.demand = self._merged(run.demand, request)
        self._demands += 1
        try:
            await run.ended.wait()
        finally:
            self._demands -= 1
            self._demand_ended.notify()
        if run.error is not None:
            raise run.error

    async def drain(self) -> None:
        """Wait until no caller waits for a run. Closing the supervisor would cancel that run."""
        while self._demands:
            await self._demand_ended.wait()

    def offer(self, request: R) -> anyio.Event | None:
        """Start a job for a sweep, and return an event that is set when its first run ends.

        Return None if the key has a job or is backing off, or if the queue is full or closed.
        """
        if request.job_key in self._jobs or self._is_backing_off(request.job_key):
            return None
        run = self._add_request(request)
        return run.ended if run else None

    def start_sweep_task(self, part: Callable[[], Awaitable[None]]) -> None:
        """Run a part of a sweep that the next sweep does not wait for. Only a sweep calls this."""
        assert self._tasks is not None
        self._tasks.start_soon(self._sweep_once, part)

    def sweep_now(self) -> None:
        """Sweep at once, or as soon as the sweep that is under way has ended."""
        self._sweep_wanted = True
        self._sweep_wakeup.notify()

    def _add_request(self, request: R) -> _Run[R] | None:
        try:
            run = self._next_run(request)
        except (OverloadedError, ClosedError):
            return None
        run.request = self._merged(run.request, request)
        return run

    def _next_run(self, request: R) -> _Run[R]:
        """Return the run that will serve `request`. Make a job for it if its key has none."""
        self.start()
        if self._actor is None or not self._actor.running:
            raise ClosedError(f"The {self._name} has stopped, because its supervisor has closed.")
        if (job := self._jobs.get(request.job_key)) is None:
            tenant = request.key.tenant
            if not self._has_room(tenant):
                raise OverloadedError(f"The {self._name} has too many jobs. Try again shortly.")
            job = self._jobs[request.job_key] = _KeyJob(request.job_key, tenant)
            self._jobs_of_tenant[tenant] += 1
            # The actor starts the task, so that it sees none of the caller's context variables.
            self._unstarted.append(job)
            self._job_added.notify()
        job.next_run = job.next_run or _Run()
        return job.next_run

    def _has_room(self, tenant: str) -> bool:
        policy, own = self._policy, self._jobs_of_tenant[tenant]
        left = policy.max_jobs - len(self._jobs)
        if policy.keeps_room and own and left <= max(own, policy.max_jobs // 10):
            return False
        return left > 0 and own < policy.max_jobs_of_tenant

    def _merged(self, earlier: R | None, later: R) -> R:
        return later if earlier is None else self._merge(earlier, later)

    async def _serve(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                self._tasks = tasks
                if self._sweep is not None:
                    tasks.start_soon(self._sweep_repeatedly, self._sweep)
                while True:
                    while self._unstarted:
                        tasks.start_soon(self._work, self._unstarted.popleft(), tasks)
                    await self._job_added.wait()
        finally:
            self._backoffs.clear()  # Their retries were tasks of this instance.
            self._retries_of_tenant.clear()

    async def _work(self, job: _KeyJob[R], tasks: TaskGroup) -> None:
        try:
            while (run := job.next_run) is not None:
                job.next_run = None
                # The run before this one may have failed since the request came.
                if run.demand is None and run.request and self._join_retry(run.request):
                    run.ended.set()
                    continue
                result = await self._run_once(run)
                if result is RunResult.DONE:
                    self._backoffs.pop(job.job_key, None)
                elif result is RunResult.NOT_APPLICABLE:
                    self._back_off(job.job_key, self._policy.max_backoff)
                elif run.request is not None:
                    self._schedule_retry(run.request, tasks)
        finally:
            self._drop_job(job)

    async def _run_once(self, run: _Run[R]) -> RunResult:
        request = run.demand or run.request
        assert request is not None
        try:
            with contain_cancellation():
                return await self._run(request)
        except Exception as error:
            run.error = error
            if run.request is not None and not isinstance(error, ClosedError | QuotaExceededError):
                logger.warning("The %s failed for %r: %r", self._name, request.key, error)
            return RunResult.TRY_LATER
        except BaseException:
            run.error = self._stopped_error()
            raise
        finally:
            run.ended.set()

    def _drop_job(self, job: _KeyJob[R]) -> None:
        del self._jobs[job.job_key]
        self._jobs_of_tenant[job.tenant] -= 1
        if not self._jobs_of_tenant[job.tenant]:
            del self._jobs_of_tenant[job.tenant]
        if job.next_run is not None:
            job.next_run.error = self._stopped_error()
            job.next_run.ended.set()

    def _drop_jobs(self) -> None:
        """The actor has ended for good, so release the callers whose jobs never started."""
        while self._unstarted:
            self._drop_job(self._unstarted.popleft())

    def _stopped_error(self) -> ClosedError:
        return ClosedError(f"The {self._name} stopped before it had finished.")

    def _is_backing_off(self, job_key: Hashable) -> bool:
        backoff = self._backoffs.get(job_key)
        return backoff is not None and backoff.until > anyio.current_time()

    def _join_retry(self, request: R) -> bool:
        """Merge `request` into its key's scheduled retry, if it has to wait for one."""
        backoff = self._backoffs.get(request.job_key)
        if not self._policy.requests_wait_for_retry or backoff is None or backoff.retry is None:
            return False
        backoff.retry = self._merge(backoff.retry, request)
        return True

    def _schedule_retry(self, request: R, tasks: TaskGroup) -> None:
        job_key = request.job_key
        if self._is_backing_off(job_key):
            return  # This run came early. It does not lengthen the back-off that is under way.
        previous = self._backoffs.get(job_key)
        delay = 2 * previous.delay if previous else _FIRST_DELAY
        tenant = request.key.tenant
        has_too_many = self._retries_of_tenant[tenant] >= self._policy.max_jobs_of_tenant
        if delay > _MAX_RETRY_DELAY or has_too_many:
            self._back_off(job_key, min(delay, self._policy.max_backoff))
            return
        backoff = self._back_off(job_key, delay)
        # Jitter keeps the keys that failed in one outage from all coming back together.
        backoff.until += delay * random.uniform(0, 0.2)
        backoff.retry = request
        self._retries_of_tenant[tenant] += 1
        tasks.start_soon(self._retry_when_due, job_key, tenant, backoff)

    def _back_off(self, job_key: Hashable, delay: float) -> _KeyBackoff[R]:
        backoff: _KeyBackoff[R] = _KeyBackoff(delay, anyio.current_time() + delay)
        self._backoffs.pop(job_key, None)
        if delay:
            self._backoffs[job_key] = backoff
        if len(self._backoffs) > _MAX_BACKOFFS:
            self._backoffs.popitem(last=False)
        return backoff

    async def _retry_when_due(
        self, job_key: Hashable, tenant: str, backoff: _KeyBackoff[R]
    ) -> None:
        await anyio.sleep_until(backoff.until)
        self._retries_of_tenant[tenant] -= 1
        if not self._retries_of_tenant[tenant]:
            del self._retries_of_tenant[tenant]
        request, backoff.retry, backoff.until = backoff.retry, None, 0.0
        if request is not None and self._backoffs.get(job_key) is backoff:
            self._add_request(request)

    async def _sweep_repeatedly(self, sweep: Callable[[], Awaitable[None]]) -> None:
        interval = Interval(self._policy.sweep_interval)
        while True:
            self._sweep_wanted = False
            began = anyio.current_time()
            await self._sweep_once(sweep)
            with anyio.CancelScope(deadline=interval.next_due(began, anyio.current_time())):
                await anyio.lowlevel.checkpoint()
                if not self._sweep_wanted:
                    await self._sweep_wakeup.wait()

    async def _sweep_once(self, sweep: Callable[[], Awaitable[None]]) -> None:
        try:
            with contain_cancellation(), suppress(ClosedError):
                await sweep()
        except StorageError as error:
            logger.warning("The %s's sweep failed: %s", self._name, error)
