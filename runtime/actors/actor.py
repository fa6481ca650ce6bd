"""The classes that users derive their actors from."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from runtime.actors.ref import ActorRef

M = TypeVar("M")
A = TypeVar("A")


class Actor(ABC, Generic[M, A]):
    """Handles messages of type `M`, one at a time, on the event loop. Its answers are `A`."""

    ref: "ActorRef[M, A]"
    """Its own handle, from `on_start` on."""

    async def on_start(self) -> None:
        """Runs before an instance's first message."""

    @abstractmethod
    async def receive(self, message: M, /) -> A:
        """Handle a message. An exception is a crash: the asker gets it, and the actor restarts."""

    async def on_stop(self) -> None:
        """Runs when an instance that had started ends, whether it was stopped or crashed."""


class ThreadActor(ABC, Generic[M, A]):
    """An actor that may block: its hooks and `receive` run on one thread of its own.

    `__init__` runs on the loop, so open what is tied to a thread in `on_start`.
    """

    ref: "ActorRef[M, A]"
    """Its own handle, from `on_start` on."""

    def on_start(self) -> None:
        """Runs before an instance's first message."""

    @abstractmethod
    def receive(self, message: M, /) -> A:
        """Handle a message. An exception is a crash: the asker gets it, and the actor restarts."""

    def on_stop(self) -> None:
        """Runs when an instance that had started ends, whether it was stopped or crashed."""
