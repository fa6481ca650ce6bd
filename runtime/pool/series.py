"""A call that runs again and again."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import anyio

from runtime.errors import OverloadedError
from runtime.pool.job import Job
from runtime.pool.options import Options
from runtime.pool.task import TaskCall
from runtime.pool.work import Status, Work, logger

if TYPE_CHECKING:
    from runtime.pool.dispatcher import Dispatcher


class Series(Work):
    """Its progress is the result of each run. Runs never overlap, and missed ones are skipped."""

    def __init__(
        self, dispatcher: "Dispatcher", call: TaskCall[Any], options: Options, period: float
    ) -> None:
        super().__init__(dispatcher, f"The periodic task {call._task!r}")
        self._call = call
        self._options = options
        self._period = period
        self._job: Job | None = None
        self._pause = anyio.CancelScope()
        self._reason: Exception | None = None

    def begin(self) -> None:
        self.dispatcher.enter(self, self._options.tenant)
        self.dispatcher.spawn(self._repeat, anyio.current_time())

    def state(self) -> Status:
        return "running" if self._job and self._job.status == "running" else self.status

    def finish(self, reason: Exception) -> None:
        """Start no more runs."""
        self._reason = self._reason or reason
        self._pause.cancel()

    def cancel(self, reason: Exception) -> None:
        self.finish(reason)
        if self._job is not None:
            self._job.cancel(reason)

    def value(self) -> NoReturn:
        raise AssertionError("A series never completes.")

    def needs(self) -> Iterable[Work]:
        return ()

    async def _repeat(self, start: float) -> None:
        tick = 0
        while self._reason is None:
            tick = max(tick + 1, math.ceil((anyio.current_time() - start) / self._period))
            with anyio.CancelScope() as self._pause:
                await anyio.sleep_until(start + tick * self._period)
            if self._reason is None:
                await self._run_once()
        self.dispatcher.leave(self)
        self.settle("cancelled", self._reason)

    async def _run_once(self) -> None:
        try:
            self.dispatcher.admit(self._options.tenant)
        except OverloadedError as error:
            logger.warning("%s skipped a run: %s", self.name, error)
            return
        job = self._job = Job(self.dispatcher, self._call, self._options)
        job.error_seen = True
        job.begin()
        await job.wait()
        if job.status == "completed":
            self.report(job.result)
        elif job.status == "failed":
            logger.error("%s failed, and will run again.", self.name, exc_info=job.error)
        await job.ended.wait()
        self._job = None
