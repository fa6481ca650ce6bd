"""Ask a model through the pool, and try again while nothing has been shown."""

import logging
import random
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

import anyio

from runtime.agent.health import OUTAGES, Health
from runtime.agent.retry import MAX_EXCUSED, retry_delay
from runtime.memory.cleaning import is_blank
from runtime.pool.dispatcher import Dispatcher
from runtime.values.errors import ErrorKind, ModelError
from runtime.values.fallback import Fallback
from runtime.values.limits import Priority
from runtime.values.model import Completion, Connections, Endpoint, LlmCall, Model, Prompt, Sink
from runtime.values.text import utf8_size

logger = logging.getLogger("runtime")


class Draft(Sink, Protocol):
    @property
    def shown(self) -> bool:
        """Whether a reader may have seen some of this reply."""


class _Traffic:
    """Lives as long as some call to its endpoint does."""

    successes = 0


class Switchboard:
    """What all the model calls and tool calls of a runtime share."""

    def __init__(self, pool: Dispatcher, connections: Connections, threads: int) -> None:
        self.pool = pool
        self.connections = connections
        # For sync tools. They neither wait for the host's threads nor use them up.
        self.threads = anyio.CapacityLimiter(threads)
        self.health = Health()
        self.traffic: WeakValueDictionary[Endpoint, _Traffic] = WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Caller:
    """The switchboard, as lent to one user's work."""

    board: Switchboard
    tenant: str
    user: str
    session_id: str
    priority: Priority

    async def ask(self, model: Model | Fallback, prompt: Prompt, draft: Draft) -> Completion:
        if not isinstance(model, Fallback):
            return await self._ask_one(model, prompt, draft, patient=True)
        health = self.board.health
        fit, skipped = health.rank(model, anyio.current_time())
        for index, each in enumerate((*fit, *skipped), 1):
            try:
                # An outage is waited out only where no fit model is left to turn to.
                completion = await self._ask_one(each, prompt, draft, patient=index == len(fit))
            except ModelError as error:
                if error.kind in OUTAGES:
                    health.failed(model, each, error, anyio.current_time())
                if error.kind not in OUTAGES or draft.shown or index == len(model.models):
                    raise
                logger.warning(
                    "Falling back from the model %s: %s", each.endpoint.model, error.kind
                )
            else:
                health.succeeded(each)
                break
        return completion

    async def _ask_one(
        self, model: Model, prompt: Prompt, draft: Draft, patient: bool
    ) -> Completion:
        call = LlmCall(self.session_id, model.render(prompt))
        traffic = self.board.traffic.setdefault(model.endpoint, _Traffic())
        successes = traffic.successes
        retries = excused = 0
        while True:
            try:
                completion = await self._attempt(model, call, draft)
            except ModelError as error:
                delay = retry_delay(error, retries, model.max_retries, random.random())
                if delay is None or draft.shown or (error.kind in OUTAGES and not patient):
                    raise
                # While others get through, a 429 means a queue and not a fault.
                throttled = error.kind is ErrorKind.RATE_LIMIT
                if throttled and traffic.successes > successes and excused < MAX_EXCUSED:
                    excused += 1
                else:
                    retries += 1
            else:
                traffic.successes += 1
                return completion
            # After a 429 the pool has paused the endpoint, and the call waits in line there.
            await anyio.sleep(0 if throttled else delay)

    async def _attempt(self, model: Model, call: LlmCall, draft: Draft) -> Completion:
        completion = await self.board.pool.call_model(
            model,
            call,
            self.board.connections,
            draft,
            tenant=self.tenant,
            user=self.user,
            priority=self.priority,
            tokens=utf8_size(call.text) // 3 + (model.max_tokens or 0),
        )
        if is_blank(completion.message.text) and not completion.message.tool_calls:
            raise ModelError("The model's reply was empty.", kind=ErrorKind.INCOMPLETE)
        return completion
