"""`@task`, and the immutable calls that a task makes."""

import inspect
import pickle
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, get_args, overload

from runtime.errors import InvalidInputError, ModelError, SessionRuntimeError
from runtime.pool.signature import Signature
from runtime.values.limits import RateLimit
from runtime.values.model import Endpoint

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Place = Literal["loop", "thread", "process"]


@dataclass(frozen=True, slots=True)
class Charge:
    """What makes a task a model call, whose result is a `Completion`."""

    endpoint: Endpoint
    rate_limit: RateLimit | None
    tokens: int
    retry_delay: Callable[[ModelError, int], float | None]


@dataclass(frozen=True, slots=True)
class TaskCall(Generic[R_co]):
    """A task with a copy of its arguments. A pool can run it any number of times."""

    _task: "Task[..., R_co]"
    _arguments: bytes = field(repr=False)
    _place: Place
    _charge: Charge | None = field(default=None, repr=False)

    def _invoke(self) -> Any:
        args, kwargs = pickle.loads(self._arguments)
        return self._task.function(*args, **kwargs)


class Task(Generic[P, R_co]):
    """A marked function. Calling it runs nothing; `function` is the original."""

    def __init__(self, function: Callable[..., Any], place: Place | None) -> None:
        _check_function(function)
        update_wrapper(self, function)
        self.function = function
        self._place: Place = place or (
            "loop" if inspect.iscoroutinefunction(function) else "thread"
        )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskCall[R_co]:
        return TaskCall(self, self._signature.pack_arguments(args, kwargs), self._place)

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
        return _find, (module, name, self._place)

    @cached_property
    def _signature(self) -> Signature:
        # Made at the first call, when the names that annotations refer to exist.
        return Signature(self.function)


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
def task(*, runs_in: Place | None = None) -> _Decorator: ...
def task(function: Callable[..., Any] | None = None, /, *, runs_in: Place | None = None) -> Any:
    """Mark a module-level function as a task.

    By default an async function runs on the loop, and any other in a thread.
    """
    if runs_in is not None:
        check_place(runs_in)
    return partial(Task, place=runs_in) if function is None else Task(function, runs_in)


def check_place(place: Place) -> None:
    if place not in get_args(Place):
        raise InvalidInputError(f'runs_in must be "loop", "thread" or "process", not {place!r}.')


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


def _find(module: str, name: str, place: Place) -> Task[..., Any]:
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InvalidInputError(
            f"The worker cannot import {module}.{name}: {error}. Define the task in a file that "
            "it can import, and not under `if __name__ == '__main__':`."
        ) from error
    return found if isinstance(found, Task) else Task(found, place)


class TaskError(SessionRuntimeError):
    """A task's process died, it tried to exit, or it would have waited for itself."""


class TaskCancelledError(SessionRuntimeError):
    """The task was cancelled, or one that it had to follow did not complete."""
