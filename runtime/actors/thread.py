"""The thread of a `ThreadActor`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

import anyio
import sniffio

from runtime.actors.supervisor_state import SupervisorState


class ActorThread:
    """Runs one actor's calls in order.

    The thread is a daemon, unlike an executor's, so a call that never returns cannot keep the
    process from exiting.
    """

    def __init__(self, supervisor: SupervisorState, name: str) -> None:
        self._supervisor = supervisor
        # This holds at most two calls: one that was abandoned, and `on_stop` behind it.
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function` on the thread. A cancellation ends the wait, but not the call."""
        outcome: Future[Any] = Future()
        done = anyio.Event()

        def run() -> None:
            # The copied context says that a loop runs here, which would mislead libraries.
            sniffio.current_async_library_cvar.set(None)
            try:
                outcome.set_result(function(*args))
            except BaseException as error:
                outcome.set_exception(error)
            with suppress(RuntimeError):  # The loop has ended, so nobody waits.
                self._supervisor.call_on_loop(done.set)

        self._calls.put(partial(copy_context().run, run))
        await done.wait()
        error = outcome.exception()
        if error is not None and not isinstance(error, Exception):
            raise RuntimeError(f"The actor's thread raised {error!r}.") from error
        return outcome.result()

    def close(self) -> None:
        """Let the thread exit after the calls that it already has."""
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            del call  # Otherwise an idle actor would keep its last message in memory.
