"""A task that waits for other work of its own pool releases its slot during the wait.

Otherwise a pool full of such tasks could never run the work that they wait for.

One task can be in several such waits at once, from child tasks of its own. The first wait releases
the slot, and the last one to end queues for a new slot. If another wait begins while that request
is queued, the request is withdrawn and its waiter goes on without a slot. A wait that ends with an
exception makes the request too, but does not delay the exception until it is granted.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.pool.task import TaskError
from runtime.pool.work import Work
from runtime.scheduler.slots import Slot, Slots

current_task_slot: ContextVar["TaskSlot | None"] = ContextVar("runtime.task_slot", default=None)


class TaskSlot:
    """The slot of one attempt at a task, which it can release for a while and then take again.

    `new_slot` makes a slot of `slots` for the task. `slot` is the latest one that it made, and
    `awaiting` is the work whose handles the task is waiting on.
    """

    def __init__(self, task: Work, slots: Slots, new_slot: Callable[[Slots], Slot]) -> None:
        self.slots = slots
        self.slot = new_slot(slots)
        self.awaiting: list[Work] = []
        self.closed = False
        self._task = task
        self._new_slot = new_slot
        self._waits = 0
        self._requeued = False
        self._resumed = Wakeup()

    @asynccontextmanager
    async def released(self, work: Work | None = None) -> AsyncIterator[None]:
        """Release the slot while the task waits, for `work` or else for a model call or a turn.

        Raises `TaskError` if `work` cannot end before this task does.
        """
        if work is not None:
            self.awaiting.append(work)
            if _depends_on(work, self._task):
                self.awaiting.remove(work)
                raise TaskError(
                    f"{self._task.name} would wait for work that cannot end before it does. "
                    "Break the cycle, or submit that work outside this task's runner."
                )
        self._waits += 1
        self.slot.release()
        self._resume()  # Another of the task's waits may be queued for the slot just withdrawn.
        try:
            yield
        finally:
            self._waits -= 1
            if work is not None:
                self.awaiting.remove(work)
            if not self._waits and not self.closed:
                self._requeued = True
                self.slot = self._new_slot(self.slots)
                self.slot.request(lambda _: self._resume())
        if self._requeued:
            await self._resumed.wait()
        else:
            await anyio.lowlevel.checkpoint()

    def close(self, *, succeeded: bool) -> None:
        """Release the slot for good, because the attempt has ended."""
        self.closed = True
        self.slot.release(succeeded=succeeded)
        self._resume()

    def _resume(self) -> None:
        self._requeued = False
        self._resumed.notify()


def _depends_on(work: Work, task: Work) -> bool:
    seen, unvisited = {work}, [work]
    while unvisited:
        if (work := unvisited.pop()) is task:
            return True
        new = {need for need in work.needs() if not need.done} - seen
        seen |= new
        unvisited += new
    return False
