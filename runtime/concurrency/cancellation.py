"""Keep a stray cancellation in the host's code from stopping the runtime."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio


@contextmanager
def contain_cancellation() -> Iterator[None]:
    """Turn a cancellation that no scope asked for into an ordinary error.

    On asyncio, awaiting a cancelled future raises `CancelledError` in a task that nobody
    cancelled. If that ended the task, its whole task group would be cancelled.
    """
    try:
        yield
    except anyio.get_cancelled_exc_class() as error:
        if anyio.current_effective_deadline() == -math.inf:
            raise
        raise RuntimeError("The code awaited something that had been cancelled.") from error
