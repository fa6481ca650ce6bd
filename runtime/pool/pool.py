"""The TaskPool: runs stateless work in slots."""

from runtime.pool.slots import Slots
from runtime.pool.statistics import PoolStatistics
from runtime.values.errors import ErrorKind, ModelError
from runtime.values.limits import Limits, Priority
from runtime.values.model import Completion, Connections, LlmCall, Model, Sink


class TaskPool:
    def __init__(self, limits: Limits) -> None:
        self.slots = Slots(limits)

    async def run(self) -> None:
        """Keep the pool's time, until cancelled."""
        await self.slots.run()

    def statistics(self) -> PoolStatistics:
        return self.slots.statistics()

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
