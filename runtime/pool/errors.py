"""How a task can end, other than by its own exception."""

from runtime.errors import SessionRuntimeError


class TaskError(SessionRuntimeError):
    """A task's process died, it tried to exit, or it would have waited for itself."""


class TaskCancelledError(SessionRuntimeError):
    """The task was cancelled, or one that it had to follow did not complete."""
