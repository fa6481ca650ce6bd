"""The TaskPool: runs stateless work in slots."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Never, TypeVar, Unpack

from runtime.concurrency.hosting import Host, hosted
from runtime.errors import InvalidInputError
from runtime.pool.composite import JobGroup, PeriodicJob
from runtime.pool.dispatcher import Dispatcher, open_dispatcher
from runtime.pool.handle import TaskHandle, result_or_cancel
from runtime.pool.job import Job, RunnerQueue
from runtime.pool.options import TaskOptions, check_seconds, read_options
from runtime.pool.task import Task, TaskCall
from runtime.pool.work import Work
from runtime.scheduler.plans import open_plans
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
    async with open_plans(limits) as limits, open_dispatcher(limits) as dispatcher:
        await host.serve(TaskPool(dispatcher))
        with host.grace(limits.shutdown_grace):
            await dispatcher.drain()


class TaskPool:
    """Runs calls of `@task` functions in a bounded number of slots, shared fairly by tenants.

    Get one from `open_pool` or `Runtime.pool`, and use it on the thread that opened it. Every
    method that takes a call also takes these keyword options:

    - `tenant` and `user` say whose share of the slots it uses. Both default to "default".
    - `priority` is "high", "medium" (the default), "low" or "idle", or a `Priority`.
    - `timeout` is the seconds for which it may run once it has its slot. By default there is no
      limit.
    - `executor` is a `concurrent.futures.Executor` to run it on, whatever its `runs_in`.

    Those methods raise `OverloadedError` if the pool or the tenant has too many open tasks, and
    `ClosedError` once the pool is closing.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def run(self, call: TaskCall[R], **options: Unpack[TaskOptions]) -> R:
        """Run a task, and return its result or raise as `TaskHandle.result` does.

        Cancelling this cancels the task.
        """
        return await result_or_cancel(self.submit(call, **options))

    async def run_group(
        self, calls: Iterable[TaskCall[R]], **options: Unpack[TaskOptions]
    ) -> list[R]:
        """Run tasks as a group, and return their results in order.

        The first failure cancels the other tasks and is raised. Cancelling this cancels them all.
        """
        return await result_or_cancel(self.submit_group(calls, **options))

    def submit(
        self,
        call: TaskCall[R],
        *,
        delay: float = 0,
        after: Iterable[TaskHandle[Any]] = (),
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[R]:
        """Submit a task and return its handle at once. The task outlives its caller.

        It queues for a slot once `delay` seconds have passed and all the handles in `after` have
        completed. If one of those fails or is cancelled, this task is cancelled.
        """
        job = Job(self._dispatcher, _checked(call), read_options(options))
        check_seconds("delay", delay, zero=True)
        earlier = self._earlier(after)
        self._dispatcher.admit(job.options.tenant)
        job.begin(delay, earlier)
        return TaskHandle(self._dispatcher, job)

    def submit_group(
        self,
        calls: Iterable[TaskCall[R]],
        *,
        delay: float = 0,
        after: Iterable[TaskHandle[Any]] = (),
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[list[R]]:
        """Submit all of the tasks or none, and return one handle for their results.

        The first to fail cancels the others. `delay` and `after` are as for `submit`.
        """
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
        return TaskHandle(self._dispatcher, group)

    def repeat(
        self, call: TaskCall[Any], *, every: float, **options: Unpack[TaskOptions]
    ) -> TaskHandle[Never]:
        """Run a task every `every` seconds, until its handle is cancelled or the pool closes.

        The first run comes after one period. Runs never overlap, and missed ones are skipped.
        Results come from the handle's `progress`. A failure is logged, and does not stop later
        runs.
        """
        check_seconds("every", every)
        shared = read_options(options)
        self._dispatcher.admit(shared.tenant)
        periodic = PeriodicJob(self._dispatcher, _checked(call), shared, every)
        periodic.begin()
        return TaskHandle(self._dispatcher, periodic)

    def runner(self, concurrency: int, *, max_waiting: int | None = None) -> "TaskRunner":
        """Return a runner that lets `concurrency` tasks into the pool at a time, in order.

        If `max_waiting` tasks wait for it already, it refuses another with `OverloadedError`.
        """
        check_count("concurrency", concurrency or 0, least=1)
        check_count("max_waiting", max_waiting)
        return TaskRunner(self._dispatcher, RunnerQueue(concurrency, max_waiting))

    def sequence(self, *, max_waiting: int | None = None) -> "TaskRunner":
        """Return a runner whose tasks each start after the one before has ended."""
        return self.runner(1, max_waiting=max_waiting)

    def statistics(self) -> PoolStatistics:
        """Return how much work is running and waiting, in all and by tenant and endpoint."""
        return self._dispatcher.statistics()

    def _earlier(self, after: Iterable[TaskHandle[Any]]) -> tuple[Work, ...]:
        handles = list(after) if isinstance(after, Iterable) else [None]
        works = tuple(
            handle._work
            for handle in handles
            if isinstance(handle, TaskHandle) and handle._dispatcher is self._dispatcher
        )
        if len(works) < len(handles):
            raise InvalidInputError("after must be a list of handles that this pool returned.")
        if any(isinstance(work, PeriodicJob) for work in works):
            raise InvalidInputError("A periodic task never completes. Take it out of after.")
        return works


class TaskRunner:
    """Lets a limited number of tasks into a pool at a time, in order of submission.

    Get one from `TaskPool.runner` or `TaskPool.sequence`. A task waits for room in the runner
    first, and only then for a slot. The options are those of `TaskPool`.
    """

    def __init__(self, dispatcher: Dispatcher, queue: RunnerQueue) -> None:
        self._dispatcher = dispatcher
        self._queue = queue

    async def run(self, call: TaskCall[R], **options: Unpack[TaskOptions]) -> R:
        """Run a task and return its result. Cancelling this cancels the task."""
        return await result_or_cancel(self.submit(call, **options))

    def submit(self, call: TaskCall[R], **options: Unpack[TaskOptions]) -> TaskHandle[R]:
        """Submit a task and return its handle at once.

        Raises `OverloadedError` if the runner's `max_waiting` is reached, or the pool is full.
        """
        job = Job(self._dispatcher, _checked(call), read_options(options), self._queue)
        self._dispatcher.admit(job.options.tenant)
        self._queue.check()
        job.begin()
        return TaskHandle(self._dispatcher, job)


def _checked(call: TaskCall[R]) -> TaskCall[R]:
    if isinstance(call, Task):
        raise InvalidInputError(f"Call the task with its arguments: {call.function.__name__}(...).")
    if not isinstance(call, TaskCall):
        raise InvalidInputError(
            f"The pool runs calls of tasks, not a {type(call).__name__}. "
            "Mark a module-level function with @task, and pass what calling it returns."
        )
    return call
