"""Tell the rate limits how a model call went."""

from runtime.errors import ErrorKind, ModelError
from runtime.pool.slots import Slot
from runtime.values.model import Completion


def meter_answer(slot: Slot, completion: Completion) -> None:
    # A server that reports no usage leaves the estimate standing.
    if (used := completion.usage.input_tokens + completion.usage.output_tokens) > 0:
        slot.used(used)


def meter_error(slot: Slot, error: ModelError) -> None:
    if error.kind is ErrorKind.RATE_LIMIT and error.retryable:
        slot.throttled(error.retry_after)  # First, so the refund starts no call.
        slot.used(0)
