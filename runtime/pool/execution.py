"""The task's side of a run, the same on the loop, in a thread and in another process."""

import inspect
import os
import pickle
import secrets
import tempfile
import traceback
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio

from runtime.errors import InvalidInputError
from runtime.pool.signature import pack
from runtime.pool.task import TaskCall, TaskCancelledError, TaskError

_current: ContextVar["RunningTask"] = ContextVar("runtime.task")


# A worker may start a call after its executor has reported it withdrawn. So the flags of the latest
# withdrawn calls stay set.
_kept_flags: deque["CancelFlag"] = deque(maxlen=1024)


class CancelFlag:
    """Tells a call in an executor's process that it was cancelled, by a temporary file.

    An executor offers no other way to reach a running call. The worker first marks the call as
    running and then checks the flag. The pool first sets the flag and then checks the mark. So on
    one machine, a cancelled call is either known to be running or never starts.
    """

    def __init__(self) -> None:
        self._path = os.path.join(tempfile.gettempdir(), f"cancel-{secrets.token_hex(16)}")
        self._running_path = f"{self._path}-running"

    @property
    def is_set(self) -> bool:
        """Whether the call was cancelled."""
        return os.path.exists(self._path)

    @property
    def call_is_running(self) -> bool:
        """Whether the call runs on this machine now."""
        return os.path.exists(self._running_path)

    @contextmanager
    def marked_running(self) -> Iterator[None]:
        """Mark the call as running for the length of a `with`."""
        _create(self._running_path)
        try:
            yield
        finally:
            _remove(self._running_path)

    def set(self) -> None:
        """Tell the call that it was cancelled."""
        _create(self._path)

    def clear(self) -> None:
        """Remove the files, once the call has returned."""
        _remove(self._path)
        _remove(self._running_path)  # A worker that died has left it.

    def keep_set(self) -> None:
        """Leave the flag set until many later flags have been kept, or the process exits."""
        weakref.finalize(self, _remove, self._path)
        _kept_flags.append(self)


def _create(path: str) -> None:
    with suppress(OSError), open(path, "x"):
        pass


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


class RunningTask:
    """A running task's link to its handle, which `current_task()` returns."""

    def __init__(
        self, send: Callable[[bytes], None] | None, flag: CancelFlag | None = None
    ) -> None:
        self._send = send
        self._cancelled = False
        self._flag = flag  # Made when the link is sent to another process.

    @property
    def cancelled(self) -> bool:
        """Whether the task was cancelled or ran out of time.

        A thread cannot be stopped from outside, so long work in one should check this and return.
        """
        return self._cancelled or (self._flag is not None and self._flag.is_set)

    def report(self, progress: object) -> None:
        """Send a copy of `progress` to the readers of `TaskHandle.progress`.

        It does not wait for a reader. Raises `InvalidInputError` if the value cannot be pickled.
        """
        data = pack(progress, "The progress")
        if self._send is not None:
            self._send(data)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._flag is None:
            self._flag = CancelFlag()
            if self._cancelled:  # An executor may serialize its work late, on another thread.
                self._cancel()
        return RunningTask, (None, self._flag)

    def _cancel(self) -> None:
        self._cancelled = True
        if self._flag is not None:
            self._flag.set()


def current_task() -> RunningTask:
    """Return the running task's link to its handle, for progress and cancellation.

    Raises `InvalidInputError` outside a task.
    """
    try:
        return _current.get()
    except LookupError:
        raise InvalidInputError("No task is running here. Call this inside a @task.") from None


@dataclass(frozen=True, slots=True)
class TaskFailure:
    """A task's exception, in a form that can always be sent to another process."""

    error: Exception

    @classmethod
    def of(cls, error: BaseException) -> "TaskFailure":
        """Wrap whatever a task raised. Anything but an `Exception` becomes a `TaskError`."""
        if isinstance(error, Exception):
            return cls(error)
        # Wrap SystemExit and the like, which would stop or cancel whoever awaits the result.
        wrapper = TaskError(f"The task raised {error!r}. Return, or raise an Exception.")
        wrapper.__cause__ = error
        return cls(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        data = b""
        with suppress(Exception):
            data = pickle.dumps(self.error)
        summary = traceback.format_exception_only(self.error)[0].strip()
        return _restore, (data, summary, "".join(traceback.format_exception(self.error)))


def _restore(data: bytes, summary: str, trace: str) -> TaskFailure:
    try:
        error = pickle.loads(data)
    except Exception:
        error = TaskError(f"The task raised an exception that cannot be serialized: {summary}")
    with suppress(Exception):  # A frozen exception takes no note.
        error.add_note(f"In the worker:\n{trace.rstrip()}")
    return TaskFailure(error)


async def run_on_loop(call: TaskCall[Any], link: RunningTask) -> bytes:
    """Run a call in the current async task, and return its pickled result."""
    _current.set(link)
    try:
        value = call._invoke()
        return call._task._signature.pack_result(
            await value if inspect.iscoroutine(value) else value
        )
    finally:
        # If the task cancelled its own asyncio task, the cancellation is raised here, where it
        # fails only this task, and not later in the pool's code.
        await anyio.lowlevel.checkpoint()


def run_blocking(call: TaskCall[Any] | bytes, link: RunningTask) -> bytes | TaskFailure:
    """Run a call on this thread, and return its pickled result or its failure.

    A call that comes as bytes is unpickled here, so that one which cannot be loaded fails like any
    other task and does not break the worker.
    """
    token = _current.set(link)
    try:
        with nullcontext() if link._flag is None else link._flag.marked_running():
            if link.cancelled:
                raise TaskCancelledError("The task was cancelled before it began.")
            loaded: TaskCall[Any] = pickle.loads(call) if isinstance(call, bytes) else call
            value = loaded._invoke()
            if inspect.iscoroutine(value):
                value = anyio.run(_wait_for, value)
            return loaded._task._signature.pack_result(value)
    except BaseException as error:
        return TaskFailure.of(error)
    finally:
        _current.reset(token)


async def _wait_for(value: Awaitable[Any]) -> Any:
    return await value
