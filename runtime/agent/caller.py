"""Ask a model through the pool, and try again while nothing has been shown."""

import random
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import anyio

from runtime.agent.retry import retry_delay
from runtime.memory.cleaning import is_blank
from runtime.pool.pool import TaskPool
from runtime.values.errors import ErrorKind, ModelError
from runtime.values.limits import Priority
from runtime.values.model import Completion, Connections, LlmCall, Model, Prompt, Sink
from runtime.values.text import utf8_size


class Draft(Sink, Protocol):
    @property
    def shown(self) -> bool:
        """Whether a reader may have seen some of this reply."""


@dataclass(frozen=True, slots=True)
class Caller:
    """The pool and the connections, as lent to one user's work."""

    pool: TaskPool
    connections: Connections
    tenant: str
    user: str
    session_id: str
    priority: Priority = Priority.MEDIUM

    async def ask(self, model: Model, prompt: Prompt, draft: Draft) -> Completion:
        call = LlmCall(self.session_id, model.render(prompt))
        for retries in count():
            try:
                return await self._attempt(model, call, draft)
            except ModelError as error:
                delay = retry_delay(error, retries, model.max_retries, random.random())
                if delay is None or draft.shown:
                    raise
            await anyio.sleep(delay)
        raise AssertionError

    async def _attempt(self, model: Model, call: LlmCall, draft: Draft) -> Completion:
        completion = await self.pool.call_model(
            model,
            call,
            self.connections,
            draft,
            tenant=self.tenant,
            user=self.user,
            priority=self.priority,
            tokens=utf8_size(call.text) // 3 + (model.max_tokens or 0),
        )
        if is_blank(completion.message.text) and not completion.message.tool_calls:
            raise ModelError("The model's reply was empty.", kind=ErrorKind.INCOMPLETE)
        return completion
