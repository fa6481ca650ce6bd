"""A model call as a task. It needs only its arguments, so it can run anywhere."""

import random
from dataclasses import dataclass, replace
from functools import partial

from runtime.agent.retry import retry_delay
from runtime.errors import ErrorKind, InvalidInputError, ModelError, too_long
from runtime.pool.task import Charge, Place, TaskCall, check_place, task
from runtime.transport.connections import HttpConnections
from runtime.validation import utf8_size
from runtime.values.limits import Limits
from runtime.values.model import Completion, LlmCall, Model

_MAX_REPLY_BYTES = Limits().max_reply_bytes


def llm_task(model: Model, call: LlmCall, *, runs_in: Place = "process") -> TaskCall[Completion]:
    """Make a task of a model call, on connections of its own.

    The pool that it is submitted to applies the endpoint's rate limits and does the retrying.
    """
    check_place(runs_in)
    if not all(hasattr(model, name) for name in ("endpoint", "run")):
        raise InvalidInputError(
            f"model must be a model, such as OpenAIChat, not {type(model).__name__}."
        )
    made = call_model(model, call)
    tokens = utf8_size(call.text) // 3 + (model.max_tokens or 0)
    charge = Charge(model.endpoint, model.rate_limit, tokens, partial(_delay, model.max_retries))
    return replace(made, _place=runs_in, _charge=charge)


@task
async def call_model(model: Model, call: LlmCall) -> Completion:
    async with HttpConnections(max_idle=1) as connections:
        return await model.run(call, connections, _Tally(_MAX_REPLY_BYTES))


def _delay(max_retries: int, error: ModelError, retries: int) -> float | None:
    delay = retry_delay(error, retries, max_retries, random.random())
    # After a 429 the pool has paused the endpoint, and the call waits in line there.
    return 0 if delay is not None and error.kind is ErrorKind.RATE_LIMIT else delay


@dataclass(slots=True)
class _Tally:
    """A sink that only stops a reply with no end."""

    max_bytes: int
    size: int = 0

    def text(self, piece: str) -> None:
        self.size += utf8_size(piece)
        if self.size > self.max_bytes:
            raise too_long(self.max_bytes)

    def reasoning(self, piece: str) -> None:
        self.text(piece)
