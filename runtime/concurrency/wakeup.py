"""Wake the tasks that are waiting for some state to change."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.lowlevel import current_token


class Wakeup:
    """Like a condition variable, without the lock that one event loop does not need.

    `notify` wakes only those who wait at that moment, and is not remembered. So check the state
    and wait with no `await` in between:

        while not queue:
            await wakeup.wait()
    """

    __slots__ = ("_event", "_first", "_make_event", "_make_future")

    def __init__(self) -> None:
        # A reader waits here for every token, and on asyncio an `anyio.Event` costs as much as
        # parsing one does. So there the first waiter gets a bare future from the loop. Others
        # cannot share it, since cancelling a task cancels the future that it awaits.
        self._first: Any = None
        self._event: anyio.Event | None = None
        self._make_future: Callable[[], Awaitable[object]] | None = None
        self._make_event: Callable[[], anyio.Event] | None = None

    def wait(self) -> Awaitable[object]:
        """Return at the next `notify`. Await the result at once."""
        if self._make_event is None:
            # Finding the running loop is slow too, so it is done once.
            self._make_event = type(anyio.Event())
            self._make_future = getattr(current_token().native_token, "create_future", None)
        if self._event is None:
            if self._make_future is not None and (self._first is None or self._first.cancelled()):
                first = self._first = self._make_future()
                return first
            self._event = self._make_event()
        return self._event.wait()

    def notify(self) -> None:
        """Wake every task that is waiting now, in the order in which they came."""
        if (first := self._first) is not None:
            self._first = None
            if not first.cancelled():
                first.set_result(None)
        if self._event is not None:
            self._event.set()
            self._event = None
