"""The TaskPool: runs stateless work in slots."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Never, TypeVar, Unpack

from runtime.concurrency.hosting import Host, hosted
from runtime.errors import InvalidInputError
from runtime.pool.composite import JobGroup, PeriodicJob
from runtime.pool.dispatcher import Dispatcher, open_dispatcher
from runtime.pool.handle import TaskHandle, own_result
from runtime.pool.job import Job, RunnerQueue
from runtime.pool.options import TaskOptions, check_seconds, read_options
from runtime.pool.task import Task, TaskCall
from runtime.pool.work import Work
from runtime.scheduler.statistics import PoolStatistics
from runtime.validation import check_count
from runtime.values.limits import Limits

R = TypeVar("R")


def open_pool(limits: Limits | None = None) -> AbstractAsyncContextManager["TaskPool"]:
    """Open a pool with no conversations, for the length of an `async with`.

    Leaving refuses new tasks, gives open ones `limits.shutdown_grace` seconds, and cancels the
    rest.
    """
    if limits is not None and not isinstance(limits, Limits):
        raise InvalidInputError(f"limits must be a Limits, not {type(limits).__name__}.")
    return hosted(partial(_serve, limits or Limits()))


async def _serve(limits: Limits, host: Host["TaskPool"]) -> None:
    async with open_dispatcher(limits) as dispatcher:
        await host.serve(TaskPool(dispatcher))
        with host.grace(limits.shutdown_grace):
            await dispatcher.drain()


class TaskPool:
    """What `open_pool` and `rt.pool` give. docs/pool.md describes the options."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def run(self, call: TaskCall[R], **options: Unpack[TaskOptions]) -> R:
        """Run a task and return its result. Cancelling this cancels the task."""
        return await own_result(self.submit(call, **options))

    async def run_group(
        self, calls: Iterable[TaskCall[R]], **options: Unpack[TaskOptions]
    ) -> list[R]:
        """Run tasks and return their results in order. Cancelling this cancels them all."""
        return await own_result(self.submit_group(calls, **options))

    def submit(
        self,
        call: TaskCall[R],
        *,
        delay: float = 0,
        after: Iterable[TaskHandle[Any]] = (),
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[R]:
        """Queue a task, once `delay` seconds have passed and all of `after` have completed."""
        job = Job(self._dispatcher, _checked(call), read_options(options))
        check_seconds("delay", delay, zero=True)
        earlier = self._earlier(after)
        self._dispatcher.admit(job.options.tenant)
        job.begin(delay, earlier)
        return TaskHandle(job)

    def submit_group(
        self,
        calls: Iterable[TaskCall[R]],
        *,
        delay: float = 0,
        after: Iterable[TaskHandle[Any]] = (),
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[list[R]]:
        """Queue all of the tasks or none. The first to fail cancels the others."""
        if not isinstance(calls, Iterable):
            raise InvalidInputError("A group takes a list of calls, such as [add(1, 2)].")
        shared = read_options(options)
        jobs = [Job(self._dispatcher, _checked(call), shared) for call in calls]
        check_seconds("delay", delay, zero=True)
        earlier = self._earlier(after)
        self._dispatcher.admit(shared.tenant, len(jobs))
        group = JobGroup(self._dispatcher, jobs)
        for job in jobs:
            job.begin(delay, earlier)
        return TaskHandle(group)

    def repeat(
        self, call: TaskCall[Any], *, every: float, **options: Unpack[TaskOptions]
    ) -> TaskHandle[Never]:
        """Run a task every so many seconds until cancelled. Its results come as progress."""
        check_seconds("every", every)
        shared = read_options(options)
        self._dispatcher.admit(shared.tenant)
        series = PeriodicJob(self._dispatcher, _checked(call), shared, every)
        series.begin()
        return TaskHandle(series)

    def runner(self, concurrency: int, *, max_waiting: int | None = None) -> "TaskRunner":
        """Return a way into the pool for `concurrency` tasks at a time, in order of submission."""
        check_count("concurrency", concurrency or 0, least=1)
        check_count("max_waiting", max_waiting)
        return TaskRunner(self._dispatcher, RunnerQueue(concurrency, max_waiting))

    def sequence(self, *, max_waiting: int | None = None) -> "TaskRunner":
        """Return a runner whose tasks each start after the one before has ended."""
        return self.runner(1, max_waiting=max_waiting)

    def statistics(self) -> PoolStatistics:
        return self._dispatcher.statistics()

    def _earlier(self, after: Iterable[TaskHandle[Any]]) -> tuple[Work, ...]:
        handles = list(after) if isinstance(after, Iterable) else [None]
        works = tuple(handle._work for handle in handles if isinstance(handle, TaskHandle))
        if len(works) < len(handles) or any(w.dispatcher is not self._dispatcher for w in works):
            raise InvalidInputError("after must be a list of handles that this pool returned.")
        if any(isinstance(work, PeriodicJob) for work in works):
            raise InvalidInputError("A periodic task never completes. Take it out of after.")
        return works


class TaskRunner:
    """Its tasks wait for one of its places, and only then for a slot of the pool."""

    def __init__(self, dispatcher: Dispatcher, places: RunnerQueue) -> None:
        self._dispatcher = dispatcher
        self._places = places

    async def run(self, call: TaskCall[R], **options: Unpack[TaskOptions]) -> R:
        """Run a task and return its result. Cancelling this cancels the task."""
        return await own_result(self.submit(call, **options))

    def submit(self, call: TaskCall[R], **options: Unpack[TaskOptions]) -> TaskHandle[R]:
        job = Job(self._dispatcher, _checked(call), read_options(options), self._places)
        self._dispatcher.admit(job.options.tenant)
        self._places.check()
        job.begin()
        return TaskHandle(job)


def _checked(call: TaskCall[R]) -> TaskCall[R]:
    if isinstance(call, Task):
        raise InvalidInputError(f"Call the task with its arguments: {call.function.__name__}(...).")
    if not isinstance(call, TaskCall):
        raise InvalidInputError(
            f"The pool runs calls of tasks, not a {type(call).__name__}. "
            "Mark a module-level function with @task, and pass what calling it returns."
        )
    return call
