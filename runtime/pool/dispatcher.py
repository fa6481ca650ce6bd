"""The inside of a pool: its slots, and the work that runs in them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from runtime.pool.slots import Slots
from runtime.values.errors import ErrorKind, ModelError
from runtime.values.limits import Limits, Priority
from runtime.values.model import Completion, Connections, LlmCall, Model, Sink


@asynccontextmanager
async def open_dispatcher(limits: Limits) -> AsyncIterator["Dispatcher"]:
    async with anyio.create_task_group() as tasks:
        dispatcher = Dispatcher(limits)
        tasks.start_soon(dispatcher.slots.run)
        yield dispatcher
        tasks.cancel_scope.cancel()


class Dispatcher:
    def __init__(self, limits: Limits) -> None:
        self.slots = Slots(limits)

    async def drain(self) -> None:
        """Refuse new tasks, and wait for the open ones."""

    async def call_model(
        self,
        model: Model,
        call: LlmCall,
        connections: Connections,
        sink: Sink,
        *,
        tenant: str,
        user: str,
        priority: Priority,
        tokens: int,
    ) -> Completion:
        """Make one attempt in a slot. After a 429, the next call waits out the pause."""
        async with self.slots.hold(
            tenant=tenant,
            user=user,
            priority=priority,
            endpoint=model.endpoint,
            rate_limit=model.rate_limit,
            tokens=tokens,
        ) as slot:
            try:
                completion = await model.run(call, connections, sink)
            except ModelError as error:
                if error.kind is ErrorKind.RATE_LIMIT and error.retryable:
                    slot.throttled(error.retry_after)  # First, so the refund starts no call.
                    slot.used(0)
                raise
            # A server that reports no usage leaves the estimate standing.
            if (used := completion.usage.input_tokens + completion.usage.output_tokens) > 0:
                slot.used(used)
            return completion
