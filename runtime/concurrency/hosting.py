"""Run a service beside the body of an `async with`, and let it close in its own time."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import anyio

from runtime.errors import ClosedError

T = TypeVar("T")


class Host(Generic[T]):
    """A service's view of the `async with` that it serves."""

    value: T

    def __init__(self) -> None:
        self._ready = anyio.Event()
        self._left = anyio.Event()
        self._grace = anyio.CancelScope()

    async def serve(self, value: T) -> None:
        """Hand `value` to the body, and return once the body has been left."""
        self.value = value
        self._ready.set()
        await self._left.wait()

    def grace(self, seconds: float) -> anyio.CancelScope:
        """A scope for work that can be cut short: after `seconds`, or if the host is cancelled."""
        self._grace.deadline = anyio.current_time() + seconds
        return self._grace


@asynccontextmanager
async def hosted(service: Callable[[Host[T]], Awaitable[None]]) -> AsyncIterator[T]:
    """Run `service` in a shielded task, so that it can still flush when its host is cancelled.

    An exception from the body or the service comes out as itself, not inside a group.
    """
    host: Host[T] = Host()
    closed = anyio.Event()

    async def run() -> None:
        try:
            with anyio.CancelScope(shield=True):
                await service(host)
        finally:
            closed.set()

    raised: BaseException | None = None
    left = False
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            try:
                await host._ready.wait()
                try:
                    yield host.value
                except Exception as error:
                    raised = error
                left = True
                host._left.set()
                await closed.wait()
            finally:
                host._left.set()
                host._grace.cancel()
    except BaseExceptionGroup as group:
        raised = group
        while isinstance(raised, BaseExceptionGroup) and len(raised.exceptions) == 1:
            raised = raised.exceptions[0]
    if raised is not None:
        raise raised
    if not left:
        raise ClosedError("The `async with` was ended early: its background tasks were cancelled.")
