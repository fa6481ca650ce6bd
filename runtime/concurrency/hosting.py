"""Run a service beside the body of an `async with`, and let it close in its own time.

The *host* is the code that wrote the `async with`. The *service* is an async function that starts
its parts, calls `Host.serve`, and closes the parts when that returns. It runs in one task of its
own, so its cancel scopes never surround the host's code.

- The service is shielded. If the host is cancelled, the service still closes in order, and only
  the work inside `Host.grace` is cut short.
- If the service fails, the body is cancelled and the `async with` raises the failure.
- However the body is left, the `async with` ends only after the service has.

A pytest-asyncio fixture enters in one task, which then ends, and leaves in another. Only the task
that entered a task group can exit it, so in that case we wait for the service ourselves and never
exit the group. Exiting would only restore the cancel scopes of the first task, which has ended.
The cost is that anyio keeps that task, and the closed service that it returned, in memory. If the
first task is still running, it stays inside our scope, so we raise an error.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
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
        """Return a scope that is cancelled after `seconds`, or as soon as the host is cancelled."""
        self._grace.deadline = anyio.current_time() + seconds
        return self._grace


@asynccontextmanager
async def hosted(service: Callable[[Host[T]], Awaitable[None]]) -> AsyncIterator[T]:
    """Run `service` for the length of an `async with`, whose body gets the value that it serves.

    An exception from the body or the service comes out as itself, not inside a group.
    """
    host: Host[T] = Host()
    closed = anyio.Event()
    failure: BaseException | None = None

    async def run() -> None:
        nonlocal failure
        try:
            with anyio.CancelScope(shield=True):
                await service(host)
        except BaseException as error:
            failure = error
            raise
        finally:
            closed.set()

    async def finish_in_another_task() -> None:
        """Do what exiting the task group would: wait for the service, and raise its failure."""
        with anyio.CancelScope(shield=True):
            await closed.wait()
        if isinstance(failure, anyio.get_cancelled_exc_class()):
            raise _ended_early()
        if failure is not None:
            raise failure
        if entered_in in anyio.get_running_tasks():
            raise RuntimeError(
                "This `async with` was left in one task, while the task that entered it is still "
                "running. Enter and leave it in the same task, and pass its value to the others."
            )

    entered_in = anyio.get_current_task()
    raised: BaseException | None = None
    left = False
    try:
        async with AsyncExitStack() as stack:
            tasks = await stack.enter_async_context(anyio.create_task_group())
            tasks.start_soon(run)
            try:
                await host._ready.wait()
                try:
                    yield host.value
                except Exception as error:
                    # Kept from the task group, so that open work still gets its grace period.
                    raised = error
                left = True
                host._left.set()
                await closed.wait()
            finally:
                host._left.set()
                host._grace.cancel()
                if anyio.get_current_task() != entered_in:
                    stack.pop_all()
                    await finish_in_another_task()
    except BaseExceptionGroup as group:
        raised = group
        while isinstance(raised, BaseExceptionGroup) and len(raised.exceptions) == 1:
            raised = raised.exceptions[0]
    if raised is not None:
        raise raised
    if not left:
        raise _ended_early()


def _ended_early() -> ClosedError:
    return ClosedError("The `async with` was ended early: its background tasks were cancelled.")
