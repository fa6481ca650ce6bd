"""A model call as a task. It needs only its arguments, so it can run anywhere."""

from dataclasses import dataclass, replace

from runtime.agent.attachments import estimate_rendered
from runtime.errors import InvalidInputError, too_long
from runtime.metering.estimates import BYTES_PER_TOKEN
from runtime.pool.task import ModelCallTerms, RunsIn, TaskCall, check_runs_in, task
from runtime.transport.connections import HttpConnections
from runtime.validation import utf8_size
from runtime.values.limits import Limits
from runtime.values.model import Completion, LlmCall, Model

_MAX_REPLY_BYTES = Limits().max_reply_bytes


def llm_task(model: Model, call: LlmCall, *, runs_in: RunsIn = "process") -> TaskCall[Completion]:
    """Make a task of a model call, for a `TaskPool` to run. Its result is a `Completion`.

    The task opens a connection of its own, so `runs_in` can be "process", "thread" or "loop", and
    it can run on an executor. The pool applies this process's rate limits to it, and retries it up
    to the model's `max_retries`. A runtime's pool also charges it to its `tenant` and `user`.

    Inside a runtime, `Scope.complete` is cheaper, since it reuses connections.
    """
    check_runs_in(runs_in)
    if not all(hasattr(model, name) for name in ("endpoint", "run")):
        raise InvalidInputError(
            f"model must be a model, such as OpenAIChat, not {type(model).__name__}."
        )
    made = call_model(model, call)
    tokens = estimate_rendered(model, call)
    # A rate limit's estimate takes three bytes for a token, and includes the whole reply.
    asked = round((tokens - (model.max_tokens or 0)) * 3 / BYTES_PER_TOKEN)
    terms = ModelCallTerms(model.endpoint, model.rate_limit, tokens, model.max_retries, asked)
    return replace(made, _runs_in=runs_in, _model_call=terms)


@task
async def call_model(model: Model, call: LlmCall) -> Completion:
    """Make one attempt at the call, on a connection that is closed afterwards."""
    async with HttpConnections(max_idle=1) as connections:
        return await model.run(call, connections, _SizeLimitSink(_MAX_REPLY_BYTES))


@dataclass(slots=True)
class _SizeLimitSink:
    """Discards the streamed pieces, and stops a reply that grows past `max_bytes`."""

    max_bytes: int
    size: int = 0

    def text(self, piece: str) -> None:
        self.size += utf8_size(piece)
        if self.size > self.max_bytes:
            raise too_long(self.max_bytes)

    def reasoning(self, piece: str) -> None:
        self.text(piece)
