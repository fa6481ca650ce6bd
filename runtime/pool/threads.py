"""Run calls on the pool's threads or on an executor, and hear back on the loop."""

import pickle
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

import anyio

from runtime.concurrency.threads import CallOnLoop
from runtime.pool.execution import RunningTask, TaskFailure, run_blocking
from runtime.pool.task import TaskCall, TaskCancelledError


class ExecutorCall:
    """A call that was submitted to an executor. It can be asked to stop, but not made to."""

    def __init__(
        self, executor: Executor, call: TaskCall[Any], link: RunningTask, call_on_loop: CallOnLoop
    ) -> None:
        self._link = link
        self._returned = returned = anyio.Event()
        self._future: Future[bytes | TaskFailure]
        if isinstance(executor, ThreadPoolExecutor):
            self._future = executor.submit(_thread_context().run, run_blocking, call, link)
        else:
            self._future = executor.submit(run_blocking, pickle.dumps(call), link)
        self._future.add_done_callback(lambda _: call_on_loop(returned.set))

    async def outcome(self) -> bytes | TaskFailure:
        """Wait for the pickled result or the failure. Cancelling leaves the call running."""
        await self._returned.wait()
        if self._future.cancelled():
            raise TaskCancelledError("The executor cancelled the task. Keep it open for longer.")
        return self._future.result()

    async def aclose(self) -> None:
        """Signal the call if it has not returned, and wait until it has."""
        link = self._link
        if not self._returned.is_set():
            link._cancel()
            # Don't cancel the future of a running call. Dask would report it as withdrawn, and
            # never say when it returns.
            if link._flag is None or not link._flag.call_is_running:
                self._future.cancel()
            with anyio.CancelScope(shield=True):
                await self._returned.wait()
        if link._flag is not None:
            if link._cancelled and self._future.cancelled():
                link._flag.keep_set()
            else:
                link._flag.clear()


def _thread_context() -> Context:
    context = Context()
    for variable, value in copy_context().items():
        # Leave out sniffio's record of the running loop, or the thread could not start its own.
        if variable.name != "current_async_library_cvar":
            context.run(variable.set, value)
    return context
