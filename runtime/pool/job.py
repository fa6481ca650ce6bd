"""One submitted call, from its wait to its end.

It waits for its delay and the tasks before it, or for its runner; then for a core if it needs a
process; and for a slot last, so that no other wait holds one.
"""

import math
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import anyio

from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ModelError, OverloadedError
from runtime.pool.execution import RunningTask, TaskFailure, run_on_loop
from runtime.pool.options import CheckedOptions
from runtime.pool.task import TaskCall, TaskCancelledError
from runtime.pool.threads import ExecutorCall
from runtime.pool.work import Work
from runtime.scheduler.slots import Slot, Slots, meter_answer, meter_error

if TYPE_CHECKING:
    from runtime.pool.dispatcher import Dispatcher

current_job: ContextVar["Job | None"] = ContextVar("runtime.job", default=None)


class Job(Work):
    def __init__(
        self,
        dispatcher: "Dispatcher",
        call: TaskCall[Any],
        options: CheckedOptions,
        runner: "RunnerQueue | None" = None,
    ) -> None:
        super().__init__(dispatcher, f"The task {call._task!r}")
        self.options = options
        self.runner = runner
        self.slot: Slot | None = None
        # See nesting.py for these three.
        self.awaiting: list[Work] = []
        self.waits = 0
        self.resumed: anyio.Event | None = None
        self.ended = anyio.Event()  # Later than `done` while a cancelled thread still runs.
        self._call = call
        self._after: tuple[Work, ...] = ()
        self._core: Slot | None = None
        self._scope: anyio.CancelScope | None = None  # Set while an async task acts for the job.
        self._errand: ExecutorCall | None = None
        self._reason: Exception | None = None
        self.result = b""
        self._retries = 0

    def begin(self, delay: float = 0, after: tuple[Work, ...] = ()) -> None:
        self.dispatcher.enter(self, self.options.tenant)
        if self.runner is not None:
            self.runner.enter(self)
        elif delay or after:
            self._postpone(delay, after)
        else:
            self.queue()

    def queue(self) -> None:
        if self._call._place == "process" and self.options.executor is None:
            self._core = self.claim(self.dispatcher.cores)
            self._core.request(self._queue_for_slot)
        else:
            self._queue_for_slot()

    def claim(self, slots: Slots) -> Slot:
        options, charge = self.options, self._call._charge
        if charge is None or slots is self.dispatcher.cores:
            return slots.hold(tenant=options.tenant, user=options.user, priority=options.priority)
        return slots.hold(
            tenant=options.tenant,
            user=options.user,
            priority=options.priority,
            endpoint=charge.endpoint,
            rate_limit=charge.rate_limit,
            tokens=charge.tokens,
        )

    def cancel(self, reason: Exception) -> None:
        if self.done or self._reason is not None:
            return
        self._reason = reason
        if self._scope is not None:
            self._scope.cancel()
        else:
            self._end()

    def value(self) -> Any:
        return pickle.loads(self.result)

    def needs(self) -> Iterable[Work]:
        ahead = () if self.runner is None else self.runner.blocking(self)
        return (*self._after, *self.awaiting, *ahead)

    def _postpone(self, delay: float, after: tuple[Work, ...] = ()) -> None:
        self.status, self._after = "waiting", after
        self._scope = anyio.CancelScope()
        self.dispatcher.spawn(self._wait, self._scope, anyio.current_time() + delay)

    async def _wait(self, scope: anyio.CancelScope, until: float) -> None:
        for work in self._after:
            if work.done:
                self._follow(work)
            else:
                work.watchers[self._follow] = None
        with scope:
            for work in self._after:
                await work.wait()
            await anyio.sleep_until(until)
        for work in self._after:
            work.watchers.pop(self._follow, None)
        self._scope, self._after = None, ()
        if self._reason is None:
            self.queue()
        else:
            self._end()

    def _follow(self, work: Work) -> None:
        if work.error is not None:
            reason = TaskCancelledError(
                f"{self.name} did not run, since one that it had to follow was not completed."
            )
            # The first cause, or a long chain of tasks would make as long a chain of errors.
            skipped = isinstance(work.error, TaskCancelledError) and work.error.__cause__
            reason.__cause__ = skipped or work.error
            self.cancel(reason)

    def _queue_for_slot(self, _: Slot | None = None) -> None:
        self.slot = self.claim(self.dispatcher.slots)
        self.slot.request(self._start)

    def _start(self, _: Slot) -> None:
        self.status = "running"
        self._scope = anyio.CancelScope()
        self.dispatcher.spawn(self._run, self._scope)

    async def _run(self, scope: anyio.CancelScope) -> None:
        current_job.set(self)
        outcome = await self._attempt(scope)
        delay = None
        if self._reason is not None:
            self.settle("cancelled", self._reason)
        elif isinstance(outcome, bytes):
            self.result = outcome
            self.settle("completed")
        elif (delay := self._retry_delay(outcome.error)) is None:
            self.settle("failed", outcome.error)
        if self._errand is not None:
            await self._errand.aclose()
        self._scope = self._errand = None
        if delay is None or self._reason is not None:
            self._end()
        else:
            self._retries += 1
            self._release()
            self._postpone(delay)

    async def _attempt(self, scope: anyio.CancelScope) -> bytes | TaskFailure:
        timeout = self.options.timeout
        scope.deadline = anyio.current_time() + (timeout or math.inf)
        try:
            with scope, contain_cancellation():
                await anyio.lowlevel.checkpoint_if_cancelled()
                outcome = await self._execute()
                if self._call._charge and self.slot and isinstance(outcome, bytes):
                    meter_answer(self.slot, pickle.loads(outcome))
                return outcome
        except (KeyboardInterrupt, anyio.get_cancelled_exc_class()):
            raise  # Ctrl-C and the end of the loop are meant for the whole program.
        except BaseException as error:
            return TaskFailure.of(error)
        return TaskFailure(TimeoutError(f"{self.name} ran past its time limit of {timeout} s."))

    async def _execute(self) -> bytes | TaskFailure:
        call, dispatcher, executor = self._call, self.dispatcher, self.options.executor
        if executor is None and call._place == "process":
            return await dispatcher.processes.run(call, self.report)
        link = RunningTask(self.report)
        if executor is None and call._place == "loop":
            try:
                return await run_on_loop(call, link)
            except anyio.get_cancelled_exc_class():
                link._cancel()  # For threads that the task started.
                raise
        self._errand = ExecutorCall(executor or dispatcher.threads, call, link, dispatcher.wake)
        return await self._errand.outcome()

    def _retry_delay(self, error: Exception) -> float | None:
        charge = self._call._charge
        if charge is None or self.slot is None or not isinstance(error, ModelError):
            return None
        meter_error(self.slot, error)
        return charge.retry_delay(error, self._retries)

    def _release(self) -> None:
        slot, core, self.slot, self._core = self.slot, self._core, None, None
        if slot is not None:
            slot.release(succeeded=self.status == "completed")
        if core is not None:
            core.release()
        if self.resumed is not None:
            self.resumed.set()

    def _end(self) -> None:
        self._release()
        if self.runner is not None:
            self.runner.leave(self)
        self.dispatcher.leave(self)
        self.settle("cancelled", self._reason)
        self.ended.set()
        del self._call  # A handle that is kept must not keep the arguments.


class RunnerQueue:
    def __init__(self, concurrency: int, max_waiting: int | None) -> None:
        self._concurrency = concurrency
        self._max_waiting = max_waiting
        self._holders: set[Job] = set()
        self._waiting: OrderedDict[Job, None] = OrderedDict()

    def check(self) -> None:
        if len(self._holders) == self._concurrency and len(self._waiting) == self._max_waiting:
            raise OverloadedError(
                f"The runner is busy, and {len(self._waiting)} tasks wait for it. "
                "Try again shortly, or raise its max_waiting."
            )

    def enter(self, job: Job) -> None:
        self._waiting[job] = None
        self._fill()

    def leave(self, job: Job) -> None:
        self._waiting.pop(job, None)
        self._holders.discard(job)
        self._fill()

    def blocking(self, job: Job) -> Iterable[Job]:
        """Return the holders, if `job` waits here and is sure to need one of them to give way."""
        if job in self._waiting and (
            self._concurrency == 1
            or all(any(work in self._waiting for work in held.awaiting) for held in self._holders)
        ):
            return self._holders
        return ()

    def _fill(self) -> None:
        if self._waiting and len(self._holders) < self._concurrency:
            job, _ = self._waiting.popitem(last=False)
            self._holders.add(job)
            job.queue()
