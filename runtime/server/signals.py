"""Hear of the signal that stops the host's server, without taking it from that server.

An ASGI app is told of a shutdown only after its requests have been drained or cancelled.
"""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class _Chained:
    def __init__(self, first: Callable[[], object], handler: Callable[..., object]) -> None:
        self._first = first
        self._handler = handler

    def __call__(self, number: int, frame: object) -> None:
        self._first()
        self._handler(number, frame)

    def __getattr__(self, name: str) -> Any:
        # sse-starlette finds uvicorn's server as the `__self__` of this signal's handler.
        return getattr(self._handler, name)


def _call_soon() -> Callable[[Callable[[], None]], object]:
    try:
        return asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        import trio

        return trio.lowlevel.current_trio_token().run_sync_soon


@contextmanager
def on_stop_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` on the event loop at SIGTERM, if something already handles that signal."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    # Ctrl-C means a shutdown only to a server that treats the two signals alike.
    numbers = [n for n in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(n) == handler]
    chained = _Chained(partial(_call_soon(), callback), handler)
    for number in numbers:
        signal.signal(number, chained)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is chained:
                signal.signal(number, handler)
