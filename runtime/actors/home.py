"""What a supervisor shares with its actors: the loop, the task group, the clock and the counts."""

import threading
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, TypeVar

from anyio import from_thread
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

from runtime.actors.leases import Leases
from runtime.errors import WrongThreadError

T = TypeVar("T")


class Home:
    def __init__(
        self, tasks: TaskGroup, grace: float, clock: Callable[[], float], leases: Leases | None
    ) -> None:
        self.leases = leases
        self.grace = grace
        self.clock = clock
        self.handled = self.crashes = self.restarts = self.given_up = 0
        self._tasks = tasks
        self._context = copy_context()
        self._thread = threading.get_ident()
        self._token = current_token()

    def start(self, run: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        """Start a task that sees none of the caller's context variables."""
        self._context.copy().run(lambda: self._tasks.start_soon(run, name=name))

    def on_loop(self, function: Callable[[], T]) -> T:
        """Call `function` on the loop's thread, from whichever thread."""
        if threading.get_ident() == self._thread:
            return function()
        return from_thread.run_sync(function, token=self._token)

    def check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise WrongThreadError(
                "Actors belong to the thread that opened their supervisor. "
                "From another thread, call them through a portal such as `rt.portal`."
            )
