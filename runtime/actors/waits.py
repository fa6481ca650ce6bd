"""Which actor waits for which, so that a deadlock becomes an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio

# For each wait of one hook or `receive`: the actor waited for, and the event that ends the wait.
_Step = list[tuple["Waits", anyio.Event]]

# Child tasks and portal calls inherit it, so their waits count as the actor's.
_current: ContextVar[tuple["Waits", _Step] | None] = ContextVar("actor_step", default=None)


class Waits:
    """One actor's node in the graph of waits."""

    def __init__(self) -> None:
        self._step: _Step | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Mark the code inside as this actor's."""
        self._step = []
        token = _current.set((self, self._step))
        try:
            yield
        finally:
            _current.reset(token)
            self._step = None

    def is_caller(self) -> bool:
        return _caller() is self

    def would_deadlock(self) -> bool:
        """Whether the caller is this actor, or one that this actor is waiting for."""
        caller = _caller()
        if caller is None:
            return False
        seen, ahead = {self}, [self]
        while ahead:
            for actor, over in ahead.pop()._step or ():
                if actor not in seen and not over.is_set():
                    seen.add(actor)
                    ahead.append(actor)
        return caller in seen

    async def wait(self, over: anyio.Event) -> None:
        """Wait for something that only this actor can bring about."""
        current = _current.get()
        step = current[1] if current else []
        step.append((self, over))
        try:
            await over.wait()
        finally:
            step.remove((self, over))


def _caller() -> Waits | None:
    current = _current.get()
    # A task that has outlived the step that started it no longer holds the actor up.
    return current[0] if current and current[0]._step is current[1] else None
