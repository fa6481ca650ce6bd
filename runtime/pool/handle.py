"""What a caller holds of submitted work."""

import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio

from runtime.pool.dispatcher import Dispatcher
from runtime.pool.task import TaskCancelledError
from runtime.pool.work import Status, Work

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class TaskHandle(Generic[R_co]):
    """A submitted task, group or periodic task, which runs whether or not its handle is kept.

    Use it on the thread that opened the pool.
    """

    __slots__ = ("_dispatcher", "_work")

    def __init__(self, dispatcher: Dispatcher, work: Work) -> None:
        self._dispatcher = dispatcher
        self._work = work

    @property
    def status(self) -> Status:
        """One of "waiting", "running", "completed", "failed" and "cancelled"."""
        return self._work.state()

    async def result(self) -> R_co:
        """Wait for a copy of the result, or raise what ended the task.

        That is the task's own exception, `TimeoutError` if it ran past its `timeout`,
        `TaskCancelledError`, `TaskError`, or `ClosedError` if the pool closed first.

        Cancelling this wait leaves the task running.
        """
        work = self._work
        await _wait(self._dispatcher, work, work.wait)
        if work.error is not None:
            work.error_seen = True
            raise work.error
        value: R_co = work.value()
        return value

    def cancel(self) -> None:
        """Stop the task, waiting or running. Nothing happens if it has ended."""
        work = self._work
        self._dispatcher.check_thread()
        work.cancel(TaskCancelledError(f"{work.name} was cancelled."))

    def progress(self) -> AsyncIterator[Any]:
        """Iterate over what the task passes to `current_task().report`, until it ends.

        The latest 256 reports are kept, so a slow reader skips older ones. A group reports how many
        of its tasks have completed, and a periodic task reports the result of each run.
        """
        return _Progress(self._dispatcher, self._work)


class _Progress:
    def __init__(self, dispatcher: Dispatcher, work: Work) -> None:
        self._dispatcher = dispatcher
        self._work = work
        self._position = 0

    def __aiter__(self) -> "_Progress":
        return self

    async def __anext__(self) -> Any:
        await anyio.lowlevel.checkpoint()
        while (report := self._work.report_after(self._position)) is None:
            if self._work.done:
                raise StopAsyncIteration
            await _wait(self._dispatcher, self._work, self._work.wait_for_change)
        self._position, data = report
        return pickle.loads(data)


async def _wait(dispatcher: Dispatcher, work: Work, wait: Callable[[], Awaitable[None]]) -> None:
    dispatcher.check_thread()
    if work.done:
        await anyio.lowlevel.checkpoint()
    elif slot := dispatcher.caller_slot():
        async with slot.released(work):
            await wait()
    else:
        await wait()


async def result_or_cancel(handle: TaskHandle[R]) -> R:
    """Wait for the result, and cancel the work if the wait ends first."""
    try:
        return await handle.result()
    except BaseException:
        handle.cancel()
        raise
