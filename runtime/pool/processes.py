"""Worker processes, started on demand and used again.

anyio's workers carry no progress and outlive the pool. In a ProcessPoolExecutor one death fails
every task, and multiprocessing leaves a tracker process behind.
"""

import multiprocessing  # noqa: F401  Lets pickle find the classes of a script. See worker.py.
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from runtime.pool.execution import TaskFailure
from runtime.pool.task import TaskCall, TaskError
from runtime.pool.worker import HEADER

_PIPE_FAULTS = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Processes:
    """A pool's worker processes. There are as many as there have been calls of `run` at once."""

    def __init__(self) -> None:
        self._idle: list[Process] = []

    async def run(
        self, call: TaskCall[Any], report: Callable[[bytes], None]
    ) -> bytes | TaskFailure:
        """Run a call in a worker, passing its progress to `report`. Cancelling kills the worker."""
        request = pickle.dumps(call)
        worker = await self._take()
        try:
            reply = await _exchange(worker, request, report)
        except BaseException as error:
            await _kill(worker)
            if not isinstance(error, _PIPE_FAULTS):
                raise
            raise TaskError(
                f"The worker process died with code {worker.returncode} while it ran "
                f"{call._task!r}. Look for a crash, an exit or a lack of memory."
            ) from None
        self._idle.append(worker)
        outcome: bytes | TaskFailure = pickle.loads(reply)
        return outcome

    async def aclose(self) -> None:
        """Kill the idle workers. Call it once no call is running."""
        while self._idle:
            await _kill(self._idle.pop())

    async def _take(self) -> Process:
        while self._idle:
            if (worker := self._idle.pop()).returncode is None:
                return worker
            await _kill(worker)
        with anyio.CancelScope(shield=True):  # A start cut short could lose the process.
            # Give the worker its own process group. Ctrl-C then reaches only the pool, and killing
            # the group also kills the worker's children.
            worker = await anyio.open_process(_command(), stderr=None, start_new_session=True)
        return worker  # noqa: RET504  To mypy, a cancel scope may swallow a return.


def _command() -> list[str]:
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", None)
    path = getattr(main, "__file__", None)
    if module == "__main__":  # A folder or an archive, which has no name to import.
        module = None
    code = (
        f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!a}; "
        f"sys.argv[:] = {sys.argv!a}; "
        f"from runtime.pool.worker import serve; serve({module!a}, {path!a})"
    )
    return [sys.executable, "-u", "-c", code]


async def _exchange(worker: Process, request: bytes, report: Callable[[bytes], None]) -> bytes:
    assert worker.stdin is not None
    assert worker.stdout is not None
    await worker.stdin.send(HEADER.pack(False, len(request)) + request)
    replies = BufferedByteReceiveStream(worker.stdout)
    while True:
        is_progress, size = HEADER.unpack(await replies.receive_exactly(HEADER.size))
        data = await replies.receive_exactly(size)
        if not is_progress:
            return data
        report(data)


async def _kill(worker: Process) -> None:
    if worker.returncode is None:
        with suppress(ProcessLookupError, PermissionError):  # It has only just died.
            if sys.platform == "win32":
                worker.kill()
            else:
                os.killpg(worker.pid, signal.SIGKILL)
    with anyio.CancelScope(shield=True):
        await worker.aclose()
