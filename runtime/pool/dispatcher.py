"""What all the jobs of one pool share: its slots, threads and processes, and its open work."""

import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from contextvars import copy_context
from typing import Any, TypeVarTuple

import anyio
from anyio.abc import TaskGroup

from runtime.concurrency.threads import make_call_on_loop
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, WrongThreadError
from runtime.metering.quotas import Metering
from runtime.pool.nesting import TaskSlot, current_task_slot
from runtime.pool.processes import Processes, count_cores
from runtime.pool.work import Work
from runtime.pool.worker import refuse_while_loading_script
from runtime.scheduler.admission import Admission
from runtime.scheduler.slots import Slots
from runtime.scheduler.statistics import PoolStatistics, with_queue
from runtime.values.limits import Limits

Args = TypeVarTuple("Args")


@asynccontextmanager
async def open_dispatcher(
    limits: Limits, metering: Metering | None = None
) -> AsyncIterator["Dispatcher"]:
    """Start a pool's shared parts for the length of an `async with`.

    Leaving cancels the open tasks and waits for them. Call `drain` first to let them finish.
    """
    refuse_while_loading_script()
    # The slots limit how many threads are at work. More threads than slots may exist, because a
    # thread that waits for another task has released its slot.
    with ThreadPoolExecutor(limits.max_pending, "runtime-task") as threads:
        async with aclosing(Processes()) as processes, anyio.create_task_group() as tasks:
            dispatcher = Dispatcher(limits, tasks, threads, processes, metering)
            tasks.start_soon(dispatcher.slots.run)
            tasks.start_soon(dispatcher.cores.run)
            try:
                yield dispatcher
            finally:
                dispatcher.cancel_all()
            await dispatcher.drain()
            tasks.cancel_scope.cancel()


class Dispatcher:
    """The inside of a pool. `TaskPool` is its public face.

    It starts open. After `drain` it admits only tasks that running tasks submit, and after
    `cancel_all` it admits none.
    """

    def __init__(
        self,
        limits: Limits,
        tasks: TaskGroup,
        threads: ThreadPoolExecutor,
        processes: Processes,
        metering: Metering | None,
    ) -> None:
        # None in a pool that is not a runtime's, and so has nowhere to keep charges.
        self.metering = metering
        self.slots = Slots(limits)
        # Tasks queue for a process as fairly as for a slot.
        self.cores = Slots(limits.model_copy(update={"max_concurrency": count_cores()}))
        self.threads = threads
        self.processes = processes
        self.call_on_loop = make_call_on_loop()
        self._tasks = tasks
        self._context = copy_context()
        self._thread = threading.get_ident()
        self._admission = Admission(limits, "tasks")
        self._open: dict[Work, str] = {}
        self._closing = False
        self._cancelled = False
        self._emptied = Wakeup()

    def check_thread(self) -> None:
        """Raise `WrongThreadError` unless this is the thread that opened the pool."""
        if threading.get_ident() != self._thread:
            raise WrongThreadError(
                "The pool was used outside the thread that opened it. "
                "Go through a portal: rt.portal.call(rt.pool.run, call)."
            )

    def admit(self, tenant: str, count: int = 1) -> None:
        """Raise unless there is room for `count` more tasks."""
        self.check_thread()
        # During the grace period, a running task may need others in order to finish.
        if self._cancelled or (self._closing and not self.called_from_task()):
            raise ClosedError("The pool is closed. Use it inside its `async with`.")
        self._admission.check(tenant, count)

    def enter(self, work: Work, tenant: str) -> None:
        """Count admitted work as open. Closing waits for it until `leave` is called."""
        self._open[work] = tenant
        self._admission.enter(tenant)
        if self._closing:
            work.stop_repeating(_closed(work))

    def leave(self, work: Work) -> None:
        """Count the work as ended."""
        self._admission.leave(self._open.pop(work))
        if not self._open:
            self._emptied.notify()

    def spawn(self, function: Callable[[*Args], Coroutine[Any, Any, None]], *args: *Args) -> None:
        """Start an async task that belongs to the pool."""
        # A task outlives its submitter, so it must not hold on to that request's context.
        self._context.run(lambda: self._tasks.start_soon(function, *args))

    async def drain(self) -> None:
        """Refuse new tasks, stop periodic ones from running again, and wait for the rest."""
        self._closing = True
        for work in self._open:
            work.stop_repeating(_closed(work))
        while self._open:
            await self._emptied.wait()

    def cancel_all(self) -> None:
        """Refuse all new tasks, and cancel the open ones with `ClosedError`."""
        self._cancelled = True
        # Newest first. Otherwise each freed slot would start a task that is about to be cancelled.
        for work in reversed(list(self._open)):
            work.cancel(_closed(work))

    def statistics(self) -> PoolStatistics:
        """Return the counts. Tasks that wait for a worker process count as waiting."""
        return with_queue(self.slots.statistics(), self.cores.statistics())

    def caller_slot(self) -> TaskSlot | None:
        """Return the slot of the task that is calling, if it is a running task of this pool."""
        slot = current_task_slot.get()
        return slot if slot and slot.slots is self.slots and not slot.closed else None

    def called_from_task(self) -> bool:
        """Whether the code that is calling is a running task of this pool."""
        return self.caller_slot() is not None

    def slot_released(self) -> AbstractAsyncContextManager[None]:
        """If the caller is a task of this pool, release its slot for the length of an `async with`.

        Use it around any wait that itself needs a slot, such as for a model call or a turn.
        """
        slot = self.caller_slot()
        return nullcontext() if slot is None else slot.released()


def _closed(work: Work) -> ClosedError:
    return ClosedError(
        f"{work.name} was stopped because the pool closed. "
        "Await it before leaving, or raise Limits.shutdown_grace."
    )
