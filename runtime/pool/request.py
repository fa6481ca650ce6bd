"""One claim on a slot, from asking to release."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from runtime.pool.meter import Meter
from runtime.pool.shares import Account
from runtime.values.limits import Priority


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Request:
    tenant: Meter
    user: str
    priority: Priority
    endpoint: Meter | None
    tokens: int
    asked_at: float
    on_grant: Callable[[], object] | None = None
    state: State = State.WAITING
    started_at: float = 0.0
    throttled: bool = False
    accounts: tuple[Account, ...] = ()
    """Where its time is charged. Work that did not have to wait took nothing from anyone."""
