"""Track which actor waits for which, so that a deadlock becomes an error.

Each actor is a node in a graph. A *step* is one call of a hook or of `receive`. While code in a
step waits for another actor (for an answer, for room in its mailbox, or for it to start or stop),
the step has an edge to that actor. A new wait would deadlock if its target can already reach the
caller along those edges.

An edge stops counting as soon as its event is set, even if the waiting task has not run yet.
Otherwise an actor could not ask one that it has just answered.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio

# The edges of one step. Each is the actor that is waited for, and the event that ends the wait.
_Step = list[tuple["WaitNode", anyio.Event]]

# Child tasks and portal calls inherit it, so their waits count as the actor's.
_current: ContextVar[tuple["WaitNode", _Step] | None] = ContextVar("actor_step", default=None)


class WaitNode:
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
        """Whether the calling code is part of this actor's current step."""
        return _caller() is self

    def would_deadlock(self) -> bool:
        """Whether the caller is this actor, or one that this actor is waiting for."""
        caller = _caller()
        if caller is None:
            return False
        seen, to_visit = {self}, [self]
        while to_visit:
            for actor, done in to_visit.pop()._step or ():
                if actor not in seen and not done.is_set():
                    seen.add(actor)
                    to_visit.append(actor)
        return caller in seen

    async def wait(self, done: anyio.Event) -> None:
        """Wait for an event that only this actor can set, and record the edge meanwhile."""
        current = _current.get()
        step = current[1] if current else []
        step.append((self, done))
        try:
            await done.wait()
        finally:
            step.remove((self, done))


def _caller() -> WaitNode | None:
    current = _current.get()
    # A task that has outlived the step that started it no longer blocks the actor.
    return current[0] if current and current[0]._step is current[1] else None
