"""Hear from a thread on the event loop."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio

CallOnLoop = Callable[[Callable[[], object]], None]


def make_call_on_loop() -> CallOnLoop:
    """Return a function with which any thread can schedule a callback on this loop.

    Unlike `anyio.from_thread` it does not wait, so a loop that joins the thread cannot deadlock.
    """
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def call_on_loop(function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            call_soon(function)

    return call_on_loop
