"""A bounded queue of letters, from which a sender can take its letter back."""

from collections import OrderedDict
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from runtime.errors import ClosedError


class Letter:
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
        if not self.settled.is_set():
            self.answer, self.error = answer, error
            self.refused = not self.admitted.is_set()
            self.admitted.set()
            self.settled.set()

    def outcome(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.answer


class Mailbox:
    """First in, first out, for the senders that wait for room too."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.closed = False
        self._queued: OrderedDict[Letter, None] = OrderedDict()
        self._waiting: OrderedDict[Letter, None] = OrderedDict()
        self._changed = anyio.Event()

    @property
    def queued(self) -> int:
        return len(self._queued)

    @property
    def full(self) -> bool:
        return len(self._queued) >= self.capacity

    def holds(self, letter: Letter) -> bool:
        return letter in self._queued or letter in self._waiting

    def post(self, letter: Letter) -> None:
        self._waiting[letter] = None
        self._admit()

    def withdraw(self, letter: Letter) -> None:
        """Take a letter back, unless the actor has begun on it."""
        self._waiting.pop(letter, None)
        self._queued.pop(letter, None)
        self._admit()

    async def take(self) -> Letter | None:
        """The next letter, or None once the mailbox is closed and empty."""
        await checkpoint()  # An actor that never awaits must not hold the loop.
        while not self._queued:
            if self.closed:
                return None
            self._changed = anyio.Event()
            await self._changed.wait()
        letter, _ = self._queued.popitem(last=False)
        self._admit()
        return letter

    def close(self, reason: str) -> None:
        """Turn away those who wait for room. What is queued can still be taken."""
        self.closed = True
        self._changed.set()
        _fail(self._waiting, reason)

    def discard(self, reason: str) -> None:
        _fail(self._queued, reason)

    def _admit(self) -> None:
        while self._waiting and not self.full:
            letter, _ = self._waiting.popitem(last=False)
            self._queued[letter] = None
            letter.admitted.set()
            self._changed.set()


def _fail(letters: OrderedDict[Letter, None], reason: str) -> None:
    while letters:
        letters.popitem(last=False)[0].settle(error=ClosedError(reason))
