"""Work that is made of several jobs: a group that runs together, and a call that repeats."""

import math
import pickle
from collections.abc import Iterable
from typing import Any, NoReturn

import anyio

from runtime.errors import OverloadedError
from runtime.pool.dispatcher import Dispatcher
from runtime.pool.job import Job
from runtime.pool.options import CheckedOptions
from runtime.pool.task import TaskCall, TaskCancelledError
from runtime.pool.work import Status, Work, logger


class JobGroup(Work):
    """Jobs that complete together or not at all. Its progress is the number that have completed.

    The first member that fails or is cancelled cancels the rest. The group settles with that
    member's error, once all have settled.
    """

    def __init__(self, dispatcher: Dispatcher, members: list[Job]) -> None:
        super().__init__("A group of tasks", dispatcher.call_on_loop)
        self._members = members
        self._open = len(members)
        self._ending: tuple[Status, Exception] | None = None
        for member in members:
            member.watchers[self._member_done] = None
        if not members:
            self.settle("completed")

    def state(self) -> Status:
        """Return "running" from when any member has left the queue until the group settles."""
        begun = not self.done and any(member.status != "waiting" for member in self._members)
        return "running" if begun else self.status

    def cancel(self, reason: Exception) -> None:
        """Cancel all the members."""
        self._stop("cancelled", reason, reason)

    def value(self) -> list[Any]:
        """Return copies of the members' results, in order."""
        return [member.value() for member in self._members]

    def needs(self) -> Iterable[Work]:
        """Return the members."""
        return self._members

    def _member_done(self, member: Work) -> None:
        member.error_seen = True
        self._open -= 1
        if member.error is None:
            self.report(pickle.dumps(len(self._members) - self._open))
        else:
            reason = TaskCancelledError("Another task of the group did not complete.")
            self._stop(member.status, member.error, reason)
        if not self._open:
            self.settle(*self._ending or ("completed", None))

    def _stop(self, status: Status, error: Exception, reason: Exception) -> None:
        if self._ending is None:
            self._ending = status, error
            # Last first. Otherwise each freed slot would start a member that is still queued.
            for member in reversed(self._members):
                member.cancel(reason)


class PeriodicJob(Work):
    """Runs a call as a new job after each period. Its progress is the result of each run.

    Runs never overlap, and missed ones are skipped.
    """

    def __init__(
        self, dispatcher: Dispatcher, call: TaskCall[Any], options: CheckedOptions, period: float
    ) -> None:
        super().__init__(f"The periodic task {call._task!r}", dispatcher.call_on_loop)
        self._dispatcher = dispatcher
        self._call = call
        self._options = options
        self._period = period
        self._job: Job | None = None
        self._pause = anyio.CancelScope()
        self._reason: Exception | None = None

    def begin(self) -> None:
        """Count the work as open, and start waiting for the first period."""
        self._dispatcher.enter(self, self._options.tenant)
        self._dispatcher.spawn(self._repeat, anyio.current_time())

    def state(self) -> Status:
        """Return "running" during a run, and "waiting" between runs."""
        return "running" if self._job and self._job.status == "running" else self.status

    def stop_repeating(self, reason: Exception) -> None:
        """Start no further runs, but let one that is under way finish."""
        self._reason = self._reason or reason
        self._pause.cancel()

    def cancel(self, reason: Exception) -> None:
        """Start no further runs, and cancel one that is under way."""
        self.stop_repeating(reason)
        if self._job is not None:
            self._job.cancel(reason)

    def value(self) -> NoReturn:
        """Never called, since periodic work ends only by being cancelled."""
        raise AssertionError("A periodic task never completes.")

    def needs(self) -> Iterable[Work]:
        """Return nothing, since periodic work can be cancelled at any time."""
        return ()

    async def _repeat(self, start: float) -> None:
        tick = 0
        while self._reason is None:
            tick = max(tick + 1, math.ceil((anyio.current_time() - start) / self._period))
            with anyio.CancelScope() as self._pause:
                await anyio.sleep_until(start + tick * self._period)
            if self._reason is None:
                await self._run_once()
        self._dispatcher.leave(self)
        self.settle("cancelled", self._reason)

    async def _run_once(self) -> None:
        try:
            self._dispatcher.admit(self._options.tenant)
        except OverloadedError as error:
            logger.warning("%s skipped a run: %s", self.name, error)
            return
        job = self._job = Job(self._dispatcher, self._call, self._options)
        job.error_seen = True
        job.begin()
        await job.wait()
        if job.status == "completed":
            self.report(job.result)
        elif job.status == "failed":
            logger.error("%s failed, and will run again.", self.name, exc_info=job.error)
        await job.ended.wait()
        self._job = None
