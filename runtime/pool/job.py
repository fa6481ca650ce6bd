"""One submitted call, from its submission to its end.

A job passes through these stages, and skips those that it does not need:

- Held back: it waits for its delay and the tasks in its `after`, or for room in its runner.
- Queued for a core, if it runs in a worker process.
- Queued for a slot. This wait comes last, so that no other wait holds a slot.
- Running. A model call that is to be retried releases its slot and core, and is held back again.
- Settled: its handle has the outcome.
- Ended: it holds nothing. A cancelled thread cannot be stopped, so this can come well after the job
  has settled, and the job keeps its slot until then.

A job has an async task only while it runs or waits for a delay or an `after`. In a queue it is just
a callback. `_scope` is set exactly while such a task exists, from before the task has started. So
`cancel` either cancels that scope and leaves the task to call `_end`, or calls `_end` itself, and
`_end` runs once. If a cancellation and a result arrive together, the cancellation wins.
"""

import math
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import Any

import anyio

from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ModelError, OverloadedError
from runtime.metering.estimates import cost_of
from runtime.metering.observers import call_outcome
from runtime.pool.dispatcher import Dispatcher
from runtime.pool.execution import RunningTask, TaskFailure, run_on_loop
from runtime.pool.nesting import TaskSlot, current_task_slot
from runtime.pool.options import CheckedOptions
from runtime.pool.task import ModelCallTerms, TaskCall, TaskCancelledError
from runtime.pool.threads import ExecutorCall
from runtime.pool.work import Work
from runtime.scheduler.retry import Retries
from runtime.scheduler.slots import Slot, Slots
from runtime.validation import utf8_size
from runtime.values.charges import Payer, Purpose
from runtime.values.model import Completion
from runtime.values.records import now


class Job(Work):
    """One call of a task. Have the dispatcher admit it, and then call `begin`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        call: TaskCall[Any],
        options: CheckedOptions,
        runner: "RunnerQueue | None" = None,
    ) -> None:
        super().__init__(f"The task {call._task!r}", dispatcher.call_on_loop)
        self.options = options
        self._dispatcher = dispatcher
        self._runner = runner
        self._slot: TaskSlot | None = None
        self.ended = anyio.Event()  # Later than `done` while a cancelled thread still runs.
        self._call = call
        self._after: tuple[Work, ...] = ()
        self._core: Slot | None = None
        self._scope: anyio.CancelScope | None = None  # Set while an async task acts for the job.
        self._executor_call: ExecutorCall | None = None
        self._cancel_reason: Exception | None = None
        self.result = b""
        self._retries = Retries(call._model_call.max_retries if call._model_call else 0)

    def begin(self, delay: float = 0, after: tuple[Work, ...] = ()) -> None:
        """Count the job as open, and start its first wait."""
        self._dispatcher.enter(self, self.options.tenant)
        if self._runner is not None:
            self._runner.enter(self)
        elif delay or after:
            self._postpone(delay, after)
        else:
            self.queue()

    def queue(self) -> None:
        """Queue for a core if the job needs one, and then for a slot."""
        if self._call._runs_in == "process" and self.options.executor is None:
            self._core = _new_slot(self.options, None, self._dispatcher.cores)
            self._core.request(self._queue_for_slot)
        else:
            self._queue_for_slot()

    @property
    def awaiting(self) -> Iterable[Work]:
        """The work whose handles this job's task is waiting on."""
        return () if self._slot is None else self._slot.awaiting

    def cancel(self, reason: Exception) -> None:
        """Stop the job at whatever stage it is in. Its handle raises `reason`."""
        if self.done or self._cancel_reason is not None:
            return
        self._cancel_reason = reason
        if self._scope is not None:
            self._scope.cancel()
        else:
            self._end()

    def value(self) -> Any:
        """Return a new copy of the result."""
        return pickle.loads(self.result)

    def needs(self) -> Iterable[Work]:
        """Return the work that this job follows, awaits, or is stuck behind in its runner."""
        ahead = () if self._runner is None else self._runner.blocking(self)
        return (*self._after, *self.awaiting, *ahead)

    def _postpone(self, delay: float, after: tuple[Work, ...] = ()) -> None:
        self.status, self._after = "waiting", after
        self._scope = anyio.CancelScope()
        self._dispatcher.spawn(self._wait, self._scope, anyio.current_time() + delay)

    async def _wait(self, scope: anyio.CancelScope, until: float) -> None:
        for work in self._after:
            if work.done:
                self._cancel_if_failed(work)
            else:
                work.watchers[self._cancel_if_failed] = None
        with scope:
            for work in self._after:
                await work.wait()
            await anyio.sleep_until(until)
        for work in self._after:
            work.watchers.pop(self._cancel_if_failed, None)
        self._scope, self._after = None, ()
        if self._cancel_reason is None:
            self.queue()
        else:
            self._end()

    def _cancel_if_failed(self, work: Work) -> None:
        if work.error is not None:
            reason = TaskCancelledError(
                f"{self.name} did not run, since one that it had to follow was not completed."
            )
            # Point to the first cause. Otherwise a long chain of tasks would make an equally long
            # chain of errors.
            skipped = isinstance(work.error, TaskCancelledError) and work.error.__cause__
            reason.__cause__ = skipped or work.error
            self.cancel(reason)

    def _queue_for_slot(self, _: Slot | None = None) -> None:
        new_slot = partial(_new_slot, self.options, self._call._model_call)
        self._slot = TaskSlot(self, self._dispatcher.slots, new_slot)
        self._slot.slot.request(self._start)

    def _start(self, _: Slot) -> None:
        self.status = "running"
        self._scope = anyio.CancelScope()
        self._dispatcher.spawn(self._run, self._scope)

    async def _run(self, scope: anyio.CancelScope) -> None:
        current_task_slot.set(self._slot)
        outcome = await self._attempt(scope)
        delay = None
        if self._cancel_reason is not None:
            self.settle("cancelled", self._cancel_reason)
        elif isinstance(outcome, bytes):
            self.result = outcome
            self.settle("completed")
        elif (delay := self._retry_delay(outcome.error)) is None:
            self.settle("failed", outcome.error)
        if self._executor_call is not None:
            await self._executor_call.aclose()
        self._scope = self._executor_call = None
        if delay is None or self._cancel_reason is not None:
            self._end()
        else:
            self._release()
            self._postpone(delay)

    async def _attempt(self, scope: anyio.CancelScope) -> bytes | TaskFailure:
        timeout = self.options.timeout
        scope.deadline = anyio.current_time() + (timeout or math.inf)
        try:
            with scope, contain_cancellation():
                await anyio.lowlevel.checkpoint_if_cancelled()
                terms = self._call._model_call
                return await (self._call_model(terms) if terms else self._execute())
        except (KeyboardInterrupt, anyio.get_cancelled_exc_class()):
            raise  # Ctrl-C and the end of the loop are meant for the whole program.
        except BaseException as error:
            return TaskFailure.of(error)
        return TaskFailure(TimeoutError(f"{self.name} ran past its time limit of {timeout} s."))

    async def _call_model(self, terms: ModelCallTerms) -> bytes | TaskFailure:
        metering = self._dispatcher.metering
        payer = Payer(self.options.tenant, self.options.user, Purpose.TASK, now())
        watch = None
        if metering:
            await metering.quotas.check(payer.tenant, payer.user)
            watch = metering.observers.watch_model_call(payer, terms.endpoint.model)

        def count(outcome: Completion | BaseException, received: int = 0) -> None:
            if metering:
                cost = cost_of(outcome, received, lambda: terms.input_tokens)
                metering.meter.count(payer, terms.endpoint.model, cost)
            if watch:
                watch.end(call_outcome(outcome))

        try:
            outcome = await self._execute()
        except BaseException as error:
            count(error)
            raise
        if isinstance(outcome, TaskFailure):
            count(outcome.error)
            return outcome
        completion: Completion = pickle.loads(outcome)
        count(completion, utf8_size(completion.message.text + completion.message.reasoning))
        if self._slot:
            self._slot.slot.record_completion(completion)
        return outcome

    async def _execute(self) -> bytes | TaskFailure:
        call, dispatcher, executor = self._call, self._dispatcher, self.options.executor
        if executor is None and call._runs_in == "process":
            return await dispatcher.processes.run(call, self.report)
        link = RunningTask(self.report)
        if executor is None and call._runs_in == "loop":
            try:
                return await run_on_loop(call, link)
            except anyio.get_cancelled_exc_class():
                link._cancel()  # Threads that the task started can check this.
                raise
        self._executor_call = ExecutorCall(
            executor or dispatcher.threads, call, link, dispatcher.call_on_loop
        )
        return await self._executor_call.outcome()

    def _retry_delay(self, error: Exception) -> float | None:
        if not (self._call._model_call and self._slot and isinstance(error, ModelError)):
            return None
        self._slot.slot.record_error(error)
        return self._retries.next_delay(error)

    def _release(self) -> None:
        slot, core, self._slot, self._core = self._slot, self._core, None, None
        if slot is not None:
            slot.close(succeeded=self.status == "completed")
        if core is not None:
            core.release()

    def _end(self) -> None:
        self._release()
        if self._runner is not None:
            self._runner.leave(self)
        self._dispatcher.leave(self)
        self.settle("cancelled", self._cancel_reason)
        self.ended.set()
        del self._call  # A handle that is kept must not keep the arguments.


class RunnerQueue:
    """Lets `concurrency` of a `TaskRunner`'s jobs into the pool at a time, in order."""

    def __init__(self, concurrency: int, max_waiting: int | None) -> None:
        self._concurrency = concurrency
        self._max_waiting = max_waiting
        self._holders: set[Job] = set()
        self._waiting: OrderedDict[Job, None] = OrderedDict()

    def check(self) -> None:
        """Raise `OverloadedError` if no more jobs may wait."""
        if len(self._holders) == self._concurrency and len(self._waiting) == self._max_waiting:
            raise OverloadedError(
                f"The runner is busy, and {len(self._waiting)} tasks wait for it. "
                "Try again shortly, or raise its max_waiting."
            )

    def enter(self, job: Job) -> None:
        """Add a job, which goes on to the pool as soon as there is room."""
        self._waiting[job] = None
        self._fill()

    def leave(self, job: Job) -> None:
        """Remove a job that has ended, and let the next one in."""
        self._waiting.pop(job, None)
        self._holders.discard(job)
        self._fill()

    def blocking(self, job: Job) -> Iterable[Job]:
        """Return the jobs let in, if `job` waits here and may be deadlocked with them.

        That is so if only one is let in at a time, or if all of them await jobs that wait here.
        """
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


def _new_slot(options: CheckedOptions, model_call: ModelCallTerms | None, slots: Slots) -> Slot:
    if model_call is None:
        return slots.hold(tenant=options.tenant, user=options.user, priority=options.priority)
    return slots.hold(
        tenant=options.tenant,
        user=options.user,
        priority=options.priority,
        endpoint=model_call.endpoint,
        rate_limit=model_call.rate_limit,
        tokens=model_call.tokens,
    )
