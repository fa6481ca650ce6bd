"""For whom a task runs, how urgently, for how long and where."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal, TypedDict

from runtime.errors import InvalidInputError
from runtime.scheduler.slots import to_priority
from runtime.values.keys import check_part
from runtime.values.limits import Priority


class TaskOptions(TypedDict, total=False):
    """The keyword arguments that every way to run a task takes.

    - `tenant` and `user` say whose share of the slots it uses. Both default to "default".
    - `priority` orders it among its tenant's work. The default is "medium".
    - `timeout` is the seconds for which it may run once it has its slot. By default there is no
      limit.
    - `executor` is a `concurrent.futures.Executor` to run it on, whatever its `runs_in`.
    """

    tenant: str
    user: str
    priority: Priority | Literal["high", "medium", "low", "idle"]
    timeout: float | None
    executor: Executor | None


@dataclass(frozen=True, slots=True)
class CheckedOptions:
    """`TaskOptions` that have been checked, with the defaults filled in."""

    tenant: str
    user: str
    priority: Priority
    timeout: float | None
    executor: Executor | None


def read_options(given: TaskOptions) -> CheckedOptions:
    """Check a caller's options, and raise `InvalidInputError` for one that is wrong."""
    if unknown := given.keys() - TaskOptions.__optional_keys__:
        known = ", ".join(TaskOptions.__annotations__)
        raise InvalidInputError(f"{min(unknown)!r} is no option of a task. Use: {known}.")
    timeout, executor = given.get("timeout"), given.get("executor")
    if timeout is not None:
        check_seconds("timeout", timeout)
    if executor is not None and not isinstance(executor, Executor):
        raise InvalidInputError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}."
        )
    return CheckedOptions(
        check_part("tenant", given.get("tenant", "default")),
        check_part("user", given.get("user", "default")),
        to_priority(given.get("priority", Priority.MEDIUM)),
        timeout,
        executor,
    )


def check_seconds(name: str, value: float, *, zero: bool = False) -> None:
    """Raise unless the value is a finite number above 0. With `zero`, 0 is allowed too."""
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (number and math.isfinite(value) and (value > 0 or (zero and value == 0))):
        least = "0 or more" if zero else "more than 0"
        raise InvalidInputError(f"{name} must be a number of seconds, {least}, not {value!r}.")
