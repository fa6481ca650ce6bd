"""The classes that actors derive from."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Generic, Never, TypeVar

from runtime.actors.ref import ActorRef

M = TypeVar("M")
A = TypeVar("A")


class Actor(ABC, Generic[M, A]):
    """A stateful worker that handles one message at a time, on the event loop.

    Derive from `Actor[M, A]`, where `M` is the type of its messages and `A` of its answers. Define
    `receive`, and pass the class to `Supervisor.spawn`. After a crash a new instance takes over,
    so state that is kept on `self` starts afresh. For code that blocks, use `ThreadActor`.
    """

    ref: ActorRef[M, A]
    """The actor's own handle. It is set after `__init__` and before `on_start`."""

    async def on_start(self) -> None:
        """Prepare an instance before its first message. Set the actor's timers here.

        If the first instance raises, `spawn` raises that error. After a restart it is a crash.
        """

    @abstractmethod
    async def receive(self, message: M, /) -> A:
        """Handle one message, and return the answer for `ActorRef.ask`.

        An exception is a crash: the asker gets it, and the actor restarts. Return a value for a
        failure that you expect.
        """

    async def on_stop(self) -> None:
        """Clean up after a stop or a crash. It runs only if `on_start` returned.

        It is cancelled after the supervisor's `grace`. An exception from it is logged.
        """


class ThreadActor(ABC, Generic[M, A]):
    """An actor that may block: its hooks and `receive` are plain functions on their own thread.

    All instances of one actor use the same thread. `__init__` runs on the event loop, so open
    whatever is tied to a thread in `on_start`. Reach sessions through `Runtime.portal`.
    """

    ref: ActorRef[M, A]
    """The actor's own handle. It is set after `__init__` and before `on_start`."""

    def on_start(self) -> None:
        """Prepare an instance before its first message. Open connections and set timers here.

        If the first instance raises, `spawn` raises that error. After a restart it is a crash.
        """

    @abstractmethod
    def receive(self, message: M, /) -> A:
        """Handle one message, and return the answer for `ActorRef.ask`.

        An exception is a crash: the asker gets it, and the actor restarts. A thread cannot be
        cancelled, so long work should return once `self.ref.running` is false.
        """

    def on_stop(self) -> None:
        """Clean up after a stop or a crash. It runs only if `on_start` returned.

        The supervisor waits `grace` seconds for it. An exception from it is logged.
        """


class ServiceActor(Actor[Never, None]):
    """An internal actor that takes no messages, and runs `serve` for as long as an instance lives.

    An exception from `serve` is a crash, and a stop cancels it at once.
    """

    def __init__(self, serve: Callable[[], Awaitable[None]]) -> None:
        self.serve = serve

    async def receive(self, message: Never, /) -> None:
        raise TypeError("A service takes no messages.")
