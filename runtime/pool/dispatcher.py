"""The inside of a pool: its slots, threads and processes, and the work that is open."""

import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from contextvars import copy_context
from typing import Any, TypeVarTuple

import anyio
from anyio.abc import TaskGroup

from runtime.errors import ClosedError, ModelError, WrongThreadError
from runtime.pool.composite import PeriodicJob
from runtime.pool.nesting import job_of, slot_given_up
from runtime.pool.processes import Processes, count_cores
from runtime.pool.threads import waker
from runtime.pool.work import Work
from runtime.pool.worker import refuse_while_loading_script
from runtime.scheduler.admission import Admission
from runtime.scheduler.slots import Slots, meter_answer, meter_error
from runtime.scheduler.statistics import PoolStatistics, with_queue
from runtime.values.limits import Limits, Priority
from runtime.values.model import Completion, Connections, LlmCall, Model, Sink

Args = TypeVarTuple("Args")


@asynccontextmanager
async def open_dispatcher(limits: Limits) -> AsyncIterator["Dispatcher"]:
    """Leaving cancels the open tasks and waits for them. `drain` first to let them finish."""
    refuse_while_loading_script()
    # Slots bound the threads at work. A thread that waits for another task has given up its own.
    with ThreadPoolExecutor(limits.max_pending, "runtime-task") as threads:
        async with aclosing(Processes()) as processes, anyio.create_task_group() as tasks:
            dispatcher = Dispatcher(limits, tasks, threads, processes)
            tasks.start_soon(dispatcher.slots.run)
            tasks.start_soon(dispatcher.cores.run)
            try:
                yield dispatcher
            finally:
                dispatcher.cancel_all()
            await dispatcher.drain()
            tasks.cancel_scope.cancel()


class Dispatcher:
    def __init__(
        self, limits: Limits, tasks: TaskGroup, threads: ThreadPoolExecutor, processes: Processes
    ) -> None:
        self.slots = Slots(limits)
        # Tasks queue for a process as fairly as for a slot.
        self.cores = Slots(limits.model_copy(update={"max_concurrency": count_cores()}))
        self.threads = threads
        self.processes = processes
        self.wake = waker()
        self._tasks = tasks
        self._context = copy_context()
        self._thread = threading.get_ident()
        self._admission = Admission(limits, "tasks")
        self._open: dict[Work, str] = {}
        self._closing = False
        self._cancelled = False
        self._emptied: anyio.Event | None = None

    def check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise WrongThreadError(
                "The pool was used outside the thread that opened it. "
                "Go through a portal: rt.portal.call(rt.pool.run, call)."
            )

    def admit(self, tenant: str, count: int = 1) -> None:
        """Raise unless there is room for `count` more tasks."""
        self.check_thread()
        # During the grace period, a running task may need others in order to finish.
        if self._cancelled or (self._closing and job_of(self) is None):
            raise ClosedError("The pool is closed. Use it inside its `async with`.")
        self._admission.check(tenant, count)

    def enter(self, work: Work, tenant: str) -> None:
        self._open[work] = tenant
        self._admission.enter(tenant)
        if self._closing and isinstance(work, PeriodicJob):
            work.finish(_closed(work))

    def leave(self, work: Work) -> None:
        self._admission.leave(self._open.pop(work))
        if not self._open and self._emptied is not None:
            self._emptied.set()

    def spawn(self, function: Callable[[*Args], Coroutine[Any, Any, None]], *args: *Args) -> None:
        # A task outlives its submitter, so it must not hold on to that request's context.
        self._context.run(lambda: self._tasks.start_soon(function, *args))

    async def drain(self) -> None:
        """Refuse new tasks, stop periodic ones from running again, and wait for the rest."""
        self._closing = True
        for work in self._open:
            if isinstance(work, PeriodicJob):
                work.finish(_closed(work))
        while self._open:
            self._emptied = anyio.Event()
            await self._emptied.wait()

    def cancel_all(self) -> None:
        self._cancelled = True
        for work in reversed(list(self._open)):  # So that what one frees starts few others.
            work.cancel(_closed(work))

    def statistics(self) -> PoolStatistics:
        return with_queue(self.slots.statistics(), self.cores.statistics())

    def runs_caller(self) -> bool:
        return job_of(self) is not None

    def stand_aside(self) -> AbstractAsyncContextManager[None]:
        """If the caller is a task of this pool, free its slot during a wait for a model call."""
        job = job_of(self)
        return nullcontext() if job is None else slot_given_up(job)

    async def call_model(
        self,
        model: Model,
        call: LlmCall,
        connections: Connections,
        sink: Sink,
        *,
        tenant: str,
        user: str,
        priority: Priority,
        tokens: int,
    ) -> Completion:
        """Make one attempt in a slot. After a 429, the next call waits out the pause."""
        async with (
            self.stand_aside(),
            self.slots.hold(
                tenant=tenant,
                user=user,
                priority=priority,
                endpoint=model.endpoint,
                rate_limit=model.rate_limit,
                tokens=tokens,
            ) as slot,
        ):
            try:
                completion = await model.run(call, connections, sink)
            except ModelError as error:
                meter_error(slot, error)
                raise
            meter_answer(slot, completion)
            return completion


def _closed(work: Work) -> ClosedError:
    return ClosedError(
        f"{work.name} was stopped because the pool closed. "
        "Await it before leaving, or raise Limits.shutdown_grace."
    )
