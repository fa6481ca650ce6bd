"""Ask a model through the pool, and try again while nothing has been shown."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.health import OUTAGES, Health
from runtime.agent.retry import MAX_EXCUSED, retry_delay
from runtime.agent.shared_limits import SharedLimits
from runtime.errors import ErrorKind, ModelError
from runtime.memory.cleaning import is_blank
from runtime.pool.dispatcher import Dispatcher
from runtime.validation import utf8_size
from runtime.values.fallback import Fallback
from runtime.values.limits import Priority
from runtime.values.model import Completion, Connections, Endpoint, LlmCall, Model, Prompt, Sink

logger = logging.getLogger("runtime")


class Draft(Sink, Protocol):
    @property
    def shown(self) -> bool:
        """Whether a reader may have seen some of this reply."""


class _Traffic:
    """Lives as long as some call to its endpoint does."""

    def __init__(self) -> None:
        self.successes = 0
        # Calls that wait for a slot, and have another model to turn to.
        self.impatient: dict[anyio.CancelScope, None] = {}


class _Watched:
    """A model that says when a call to it has left the queue."""

    def __init__(self, model: Model, on_start: Callable[[], object]) -> None:
        self._model = model
        self._on_start = on_start

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        await checkpoint_if_cancelled()
        self._on_start()
        return await self._model.run(call, connections, sink)


class ModelCallResources:
    """What all the model calls and tool calls of a runtime share."""

    def __init__(self, pool: Dispatcher, connections: Connections, threads: int) -> None:
        self.pool = pool
        self.connections = connections
        # For sync tools. They neither wait for the host's threads nor use them up.
        self.threads = anyio.CapacityLimiter(threads)
        self.health = Health()
        self.shared_limits: SharedLimits | None = None
        self._traffic: WeakValueDictionary[Endpoint, _Traffic] = WeakValueDictionary()

    def traffic_of(self, model: Model) -> _Traffic:
        return self._traffic.get(model.endpoint) or self._traffic.setdefault(
            model.endpoint, _Traffic()
        )


@dataclass(frozen=True, slots=True)
class ModelCaller:
    """The switchboard, as lent to one user's work."""

    resources: ModelCallResources
    tenant: str
    user: str
    session_id: str
    priority: Priority

    async def ask(self, model: Model | Fallback, prompt: Prompt, draft: Draft) -> Completion:
        if not isinstance(model, Fallback):
            return await self._ask_one(model, prompt, draft, patient=True)
        health = self.resources.health
        fit, skipped = health.rank(model, anyio.current_time())
        for index, each in enumerate((*fit, *skipped), 1):
            try:
                # An outage is waited out only where no fit model is left to turn to.
                if index < len(fit):
                    completion = await self._ask_unless_skipped(each, prompt, draft)
                else:
                    completion = await self._ask_one(each, prompt, draft, index == len(fit))
            except ModelError as error:
                if error.kind in OUTAGES and health.failed(
                    model, each, error, anyio.current_time()
                ):
                    for waiting in self.resources.traffic_of(each).impatient:
                        waiting.cancel()
                if error.kind not in OUTAGES or draft.shown or index == len(model.models):
                    raise
                logger.warning("Falling back from %s: %s", each.endpoint.model, error.kind)
            else:
                if completion is not None:
                    health.succeeded(each)
                    return completion
        raise AssertionError("The last model answers or raises.")

    async def _ask_unless_skipped(
        self, model: Model, prompt: Prompt, draft: Draft
    ) -> Completion | None:
        """Return None if the model comes to be skipped while this call still waits for a slot."""
        traffic = self.resources.traffic_of(model)
        with anyio.CancelScope() as scope:
            traffic.impatient[scope] = None
            started = partial(traffic.impatient.pop, scope, None)
            try:
                return await self._ask_one(
                    cast(Model, _Watched(model, started)), prompt, draft, False
                )
            finally:
                started()
        return None

    async def _ask_one(
        self, model: Model, prompt: Prompt, draft: Draft, patient: bool
    ) -> Completion:
        call = LlmCall(self.session_id, model.render(prompt))
        traffic = self.resources.traffic_of(model)
        successes = traffic.successes
        retries = excused = 0
        while True:
            try:
                completion = await self._attempt(model, call, draft, patient)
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

    async def _attempt(
        self, model: Model, call: LlmCall, draft: Draft, patient: bool
    ) -> Completion:
        tokens = utf8_size(call.text) // 3 + (model.max_tokens or 0)
        if (shared := self.resources.shared_limits) is None:
            completion = await self._call(model, call, draft, tokens)
        else:
            async with (
                self.resources.pool.stand_aside(),
                shared.permit(
                    model, self.tenant, self.user, self.priority, tokens, patient
                ) as permit,
            ):
                watched = cast(Model, _Watched(model, permit.started))
                completion = await self._call(watched, call, draft, tokens)
                permit.answered(completion)
        if is_blank(completion.message.text) and not completion.message.tool_calls:
            raise ModelError("The model's reply was empty.", kind=ErrorKind.INCOMPLETE)
        return completion

    async def _call(self, model: Model, call: LlmCall, draft: Draft, tokens: int) -> Completion:
        return await self.resources.pool.call_model(
            model,
            call,
            self.resources.connections,
            draft,
            tenant=self.tenant,
            user=self.user,
            priority=self.priority,
            tokens=tokens,
        )
