"""What a caller holds of submitted work."""

import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio

from runtime.pool.nesting import job_of, slot_given_up
from runtime.pool.task import TaskCancelledError
from runtime.pool.work import Status, Work

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class TaskHandle(Generic[R_co]):
    """A task, a group or a periodic task. It runs whether or not anyone keeps its handle."""

    __slots__ = ("_work",)

    def __init__(self, work: Work) -> None:
        self._work = work

    @property
    def status(self) -> Status:
        """One of "waiting", "running", "completed", "failed" and "cancelled"."""
        return self._work.state()

    async def result(self) -> R_co:
        """Wait for a copy of the result, or raise what ended the task.

        Cancelling this wait leaves the task running.
        """
        work = self._work
        await _wait(work, work.wait)
        if work.error is not None:
            work.error_seen = True
            raise work.error
        value: R_co = work.value()
        return value

    def cancel(self) -> None:
        """Stop the task, waiting or running. Nothing happens if it has ended."""
        work = self._work
        work.dispatcher.check_thread()
        work.cancel(TaskCancelledError(f"{work.name} was cancelled."))

    def progress(self) -> AsyncIterator[Any]:
        """Follow the task's reports until it ends. The latest 256 are kept for a slow reader."""
        return _Progress(self._work)


class _Progress:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._position = 0

    def __aiter__(self) -> "_Progress":
        return self

    async def __anext__(self) -> Any:
        await anyio.lowlevel.checkpoint()
        while (report := self._work.report_after(self._position)) is None:
            if self._work.done:
                raise StopAsyncIteration
            await _wait(self._work, self._work.change)
        self._position, data = report
        return pickle.loads(data)


async def _wait(work: Work, wait: Callable[[], Awaitable[None]]) -> None:
    work.dispatcher.check_thread()
    if work.done:
        await anyio.lowlevel.checkpoint()
    elif job := job_of(work.dispatcher):
        async with slot_given_up(job, work):
            await wait()
    else:
        await wait()


async def own_result(handle: TaskHandle[R]) -> R:
    """Wait for the result, and cancel the work if the wait ends first."""
    try:
        return await handle.result()
    except BaseException:
        handle.cancel()
        raise
