"""`@task`, the immutable calls that a task makes, and the errors with which a task can end."""

import inspect
import pickle
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, get_args, overload

from runtime.errors import InvalidInputError, SessionRuntimeError
from runtime.pool.signature import TaskSignature
from runtime.values.limits import RateLimit
from runtime.values.model import Endpoint

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

RunsIn = Literal["loop", "thread", "process"]


@dataclass(frozen=True, slots=True)
class ModelCallTerms:
    """What the pool needs to rate-limit and retry a task whose result is a `Completion`."""

    endpoint: Endpoint
    rate_limit: RateLimit | None
    tokens: int
    max_retries: int
    # What to charge for the prompt if the server reports no usage.
    input_tokens: int = 0


@dataclass(frozen=True, slots=True)
class TaskCall(Generic[R_co]):
    """A task with a copy of its arguments, made by calling a `@task` function.

    It is immutable, and a pool can run it any number of times.
    """

    _task: "Task[..., R_co]"
    _arguments: bytes = field(repr=False)
    _runs_in: RunsIn
    _model_call: ModelCallTerms | None = field(default=None, repr=False)

    def _invoke(self) -> Any:
        args, kwargs = pickle.loads(self._arguments)
        return self._task.function(*args, **kwargs)


class Task(Generic[P, R_co]):
    """A function marked with `@task`. Calling it runs nothing, and `function` is the original."""

    def __init__(self, function: Callable[..., Any], runs_in: RunsIn | None) -> None:
        _check_function(function)
        update_wrapper(self, function)
        self.function = function
        self._runs_in: RunsIn = runs_in or (
            "loop" if inspect.iscoroutinefunction(function) else "thread"
        )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskCall[R_co]:
        """Check and copy the arguments, and return a call for a pool to run."""
        return TaskCall(self, self._signature.pack_arguments(args, kwargs), self._runs_in)

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    def __reduce__(self) -> tuple[Any, ...]:
        module, name = self.function.__module__, self.function.__name__
        found = getattr(sys.modules.get(module), name, None)
        if found is not self and found is not self.function:
            raise InvalidInputError(
                f"{self!r} is no longer this task, so another process cannot find it. "
                "Give the task a name of its own, and make @task its outermost decorator."
            )
        return _find, (module, name, self._runs_in)

    @cached_property
    def _signature(self) -> TaskSignature:
        # Made at the first call, when the names that annotations refer to exist.
        return TaskSignature(self.function)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def task(function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
@overload
def task(function: Callable[P, R], /) -> Task[P, R]: ...
@overload
def task(*, runs_in: RunsIn | None = None) -> _Decorator: ...
def task(function: Callable[..., Any] | None = None, /, *, runs_in: RunsIn | None = None) -> Any:
    """Mark a module-level function, sync or async, as a task that a pool can run.

    Calling the marked function runs nothing, and returns a `TaskCall`. Its arguments and result are
    checked against the function's annotations, and are copied with pickle.

    `runs_in` is "loop", "thread" or "process". By default an async function runs on the event loop,
    and any other in a thread.

    Raises `InvalidInputError` for a closure, a lambda, a method or a generator.
    """
    if runs_in is not None:
        check_runs_in(runs_in)
    return partial(Task, runs_in=runs_in) if function is None else Task(function, runs_in)


def check_runs_in(runs_in: RunsIn) -> None:
    """Raise `InvalidInputError` unless a task can run there."""
    if runs_in not in get_args(RunsIn):
        raise InvalidInputError(f'runs_in must be "loop", "thread" or "process", not {runs_in!r}.')


def _check_function(function: Callable[..., Any]) -> None:
    if inspect.ismethod(function):
        fault = "a bound method, which carries its object's state"
    elif not inspect.isfunction(function):
        fault = "not a plain function"
    elif function.__name__ == "<lambda>":
        fault = "a lambda, which has no name to be found by"
    elif "<locals>" in function.__qualname__:
        fault = "a closure, which carries the state of the function around it"
    elif "." in function.__qualname__:
        fault = "defined in a class"
    elif inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInputError(
            f"{function.__name__} is a generator, and a task has one result. "
            "Return a list, or send the values with current_task().report()."
        )
    else:
        return
    raise InvalidInputError(
        f"{getattr(function, '__qualname__', type(function).__name__)} is {fault}. Write the task "
        "with def at the top level of a module, and pass what it needs as arguments."
    )


def _find(module: str, name: str, runs_in: RunsIn) -> Task[..., Any]:
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InvalidInputError(
            f"The worker cannot import {module}.{name}: {error}. Define the task in a file that "
            "it can import, and not under `if __name__ == '__main__':`."
        ) from error
    return found if isinstance(found, Task) else Task(found, runs_in)


class TaskError(SessionRuntimeError):
    """A task failed for a reason other than an exception of its own.

    Its process died, it tried to exit, its exception could not be pickled, or it would have waited
    for itself.
    """


class TaskCancelledError(SessionRuntimeError):
    """The task was cancelled, or one that it had to follow did not complete."""
