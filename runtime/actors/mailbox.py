"""An actor's bounded queue of messages.

A message travels in an `Envelope`, which goes through these states:

    waiting for room -> queued -> taken by the actor -> settled with an answer or an error

Both lines are first in, first out, and an envelope waits only while the queue is full, so no
sender can overtake another. Until the actor takes it, its sender can withdraw it. Closing the
mailbox refuses the envelopes that wait for room, and leaves the queued ones to be taken.
"""

from collections import OrderedDict
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError


class Envelope:
    """A message, and what became of it."""

    __slots__ = ("admitted", "answer", "error", "message", "refused", "settled")

    def __init__(self, message: Any) -> None:
        self.message = message
        self.admitted = anyio.Event()
        self.settled = anyio.Event()
        self.refused = False
        self.answer: Any = None
        self.error: Exception | None = None

    def settle(self, answer: Any = None, error: Exception | None = None) -> None:
        """Record the outcome and wake the sender. Only the first call counts."""
        if not self.settled.is_set():
            self.answer, self.error = answer, error
            self.refused = not self.admitted.is_set()
            self.admitted.set()
            self.settled.set()

    def result(self) -> Any:
        """Return the answer, or raise the error."""
        if self.error is not None:
            raise self.error
        return self.answer


class Mailbox:
    """Any number of senders post to it, and only the actor's runner takes from it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.closed = False
        self._queued: OrderedDict[Envelope, None] = OrderedDict()
        self._waiting: OrderedDict[Envelope, None] = OrderedDict()
        self._wakeup = Wakeup()

    @property
    def queued(self) -> int:
        return len(self._queued)

    @property
    def full(self) -> bool:
        return len(self._queued) >= self.capacity

    def holds(self, envelope: Envelope) -> bool:
        return envelope in self._queued or envelope in self._waiting

    def post(self, envelope: Envelope) -> None:
        self._waiting[envelope] = None
        self._admit()

    def withdraw(self, envelope: Envelope) -> None:
        """Remove an envelope, unless the actor has already taken it."""
        self._waiting.pop(envelope, None)
        self._queued.pop(envelope, None)
        self._admit()

    async def take(self) -> Envelope | None:
        """Wait for the next envelope. Return None once the mailbox is closed and empty."""
        await checkpoint()  # An actor that never awaits must still let other tasks run.
        while not self._queued:
            if self.closed:
                return None
            await self._wakeup.wait()
        envelope, _ = self._queued.popitem(last=False)
        self._admit()
        return envelope

    def close(self, reason: str) -> None:
        """Refuse the envelopes that wait for room. Queued ones can still be taken."""
        self.closed = True
        self._wakeup.notify()
        _fail(self._waiting, reason)

    def discard(self, reason: str) -> None:
        """Fail the queued envelopes, because no instance will take them."""
        _fail(self._queued, reason)

    def _admit(self) -> None:
        while self._waiting and not self.full:
            envelope, _ = self._waiting.popitem(last=False)
            self._queued[envelope] = None
            envelope.admitted.set()
            self._wakeup.notify()


def _fail(envelopes: OrderedDict[Envelope, None], reason: str) -> None:
    while envelopes:
        envelopes.popitem(last=False)[0].settle(error=ClosedError(reason))
