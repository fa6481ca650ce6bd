"""Wake the tasks that are waiting for some state to change."""

from collections.abc import Awaitable, Callable

import anyio


class Wakeup:
    """Like a condition variable, without the lock that one event loop does not need.

    `notify` wakes only those who wait at that moment, and is not remembered. So check the state
    and wait with no `await` in between:

        while not queue:
            await wakeup.wait()
    """

    __slots__ = ("_event", "_make_event")

    def __init__(self) -> None:
        self._event: anyio.Event | None = None
        self._make_event: Callable[[], anyio.Event] = anyio.Event

    def wait(self) -> Awaitable[object]:
        """Return at the next `notify`. Await the result at once."""
        if self._event is None:
            self._event = self._make_event()
            # Remember the class: `anyio.Event()` looks up the running loop each time, and that
            # costs more than handling a token does.
            self._make_event = type(self._event)
        return self._event.wait()

    def notify(self) -> None:
        """Wake every task that is waiting now."""
        if self._event is not None:
            self._event.set()
            self._event = None
