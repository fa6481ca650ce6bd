"""The path of a model call: choose a model, wait for a slot, run it, and retry.

`ModelCaller.ask` goes through the models of a `Fallback`, `_ask_with_retries` repeats the attempts
at one model, and `_attempt` makes one attempt under the limits. A slot is held only during an
attempt. Once a reader may have seen part of a reply, nothing is retried and no other model is
tried, since the reader would see the reply begin twice.

A prompt with attachments is read and rendered inside the slot, for each attempt. So the bytes in
memory are bounded by the slots, however many calls wait. Large ones are rendered on a thread.

Every attempt that starts is counted, however it ends. Quotas are checked inside the slot, since a
flood could otherwise pass the check all together, and then wait its turn to overshoot.
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.attachments import ReadBlob, estimate_prompt, has_attachments, with_bytes
from runtime.agent.call_limits import CallLimits
from runtime.agent.health import OUTAGES, EndpointHealth
from runtime.agent.threads import ToolThreads
from runtime.errors import ErrorKind, ModelError
from runtime.metering.estimates import cost_of, prompt_tokens
from runtime.metering.observers import call_outcome, within
from runtime.metering.quotas import Metering
from runtime.pool.dispatcher import Dispatcher
from runtime.scheduler.places import Places
from runtime.scheduler.rates import estimate_tokens
from runtime.scheduler.retry import Retries
from runtime.values.charges import Payer
from runtime.values.fallback import Fallback
from runtime.values.limits import Priority
from runtime.values.messages import is_empty
from runtime.values.model import (
    Completion,
    EmptyReplyError,
    Endpoint,
    LlmCall,
    Model,
    Prompt,
    Sink,
)
from runtime.workers.calls import CallWorkers

logger = logging.getLogger("runtime")

# A prompt with more bytes of attachments than this is rendered on a thread.
_MAX_BYTES_ON_LOOP = 2**19


class ReplySink(Sink, Protocol):
    """Receives the pieces of a reply as the model streams them."""

    @property
    def shown(self) -> bool:
        """Whether a reader may have seen some of this reply."""

    @property
    def received(self) -> int:
        """A running total of the bytes of text and reasoning, which `call_started` may reset."""

    def call_started(self) -> None:
        """The call has its slot, and is about to be sent."""


class _EndpointCalls:
    """What the calls to one endpoint know of each other. It lives as long as any of them does."""

    def __init__(self) -> None:
        self.successes = 0
        # The scopes of the calls that have not started and have another available model to try.
        # Cancelling one sends its call on to that model.
        self.divertible: dict[anyio.CancelScope, None] = {}


class ModelCallResources:
    """What all the model calls and tool calls of a runtime share.

    `threads` is how many of one tenant's sync tools may run at once, and how many of its
    handlers may hold large attachments.
    """

    def __init__(
        self,
        pool: Dispatcher,
        workers: CallWorkers,
        threads: int,
        limits: CallLimits,
        metering: Metering,
    ) -> None:
        self.pool = pool
        self.workers = workers
        self.limits = limits
        self.quotas, self.meter, self.observers = metering
        self.threads = ToolThreads(threads)
        self.renderers = Places(capacity=2, max_of_tenant=1)
        self.file_holders = Places(capacity=2 * threads, max_of_tenant=threads)
        self.health = EndpointHealth()
        self._calls: WeakValueDictionary[Endpoint, _EndpointCalls] = WeakValueDictionary()

    def calls_to(self, endpoint: Endpoint) -> _EndpointCalls:
        """Return the record that the endpoint's calls share. Hold it while a call lasts."""
        return self._calls.get(endpoint) or self._calls.setdefault(endpoint, _EndpointCalls())


@dataclass(frozen=True, slots=True)
class ModelCaller:
    """Makes model calls for one session, which count toward its tenant's and its user's share."""

    resources: ModelCallResources
    payer: Payer
    session_id: str
    priority: Priority
    read_blob: ReadBlob
    # Whether the model may stop with nothing to say.
    accepts_silence: bool = False

    async def ask(self, model: Model | Fallback, prompt: Prompt, sink: ReplySink) -> Completion:
        """Return the model's answer to the prompt, and stream its pieces to `sink` meanwhile.

        Raises the last `ModelError` once retries and fallback models are used up.
        """
        if not isinstance(model, Fallback):
            return await self._ask_with_retries(model, prompt, sink, retry_outages=True)
        health = self.resources.health
        available, skipped = health.rank(model, anyio.current_time())
        for number, each in enumerate((*available, *skipped), 1):
            try:
                # Only the last available model is retried after an outage. After an outage of
                # any other, the call moves on to the next model.
                if number < len(available):
                    completion = await self._ask_unless_diverted(each, prompt, sink)
                else:
                    completion = await self._ask_with_retries(
                        each, prompt, sink, retry_outages=number == len(available)
                    )
            except ModelError as error:
                if error.kind not in OUTAGES:
                    raise
                if health.failed(model, each, error, anyio.current_time()):
                    for scope in self.resources.calls_to(each.endpoint).divertible:
                        scope.cancel()
                if sink.shown or number == len(model.models):
                    raise
                logger.warning("Falling back from %s: %s", each.endpoint.model, error.kind)
            else:
                if completion is not None:
                    health.succeeded(each)
                    return completion
        raise AssertionError("The last model answers or raises.")

    async def _ask_unless_diverted(
        self, model: Model, prompt: Prompt, sink: ReplySink
    ) -> Completion | None:
        """Return None if other calls find the model to be down while this one waits to start."""
        calls = self.resources.calls_to(model.endpoint)
        with anyio.CancelScope() as scope:
            calls.divertible[scope] = None
            try:
                return await self._ask_with_retries(
                    model, prompt, sink, retry_outages=False, divert_scope=scope
                )
            finally:
                calls.divertible.pop(scope, None)
        return None

    async def _ask_with_retries(
        self,
        model: Model,
        prompt: Prompt,
        sink: ReplySink,
        *,
        retry_outages: bool,
        divert_scope: anyio.CancelScope | None = None,
    ) -> Completion:
        call = prompt if has_attachments(prompt) else self._render(model, prompt)
        calls = self.resources.calls_to(model.endpoint)
        successes_before = calls.successes
        retries = Retries(model.max_retries)
        while True:
            try:
                completion = await self._attempt(
                    model, prompt, call, sink, retry_outages, divert_scope
                )
            except ModelError as error:
                if sink.shown or (error.kind in OUTAGES and not retry_outages):
                    raise
                others_succeeded = calls.successes > successes_before
                if (delay := retries.next_delay(error, others_succeeded=others_succeeded)) is None:
                    raise
            else:
                calls.successes += 1
                return completion
            await anyio.sleep(delay)

    def _render(self, model: Model, prompt: Prompt) -> LlmCall:
        return LlmCall(self.session_id, model.render(prompt))

    async def _render_with_bytes(self, model: Model, prompt: Prompt) -> LlmCall:
        prompt = await with_bytes(prompt, self.read_blob)
        refs = (ref for message in prompt.messages for ref in message.attachments)
        if sum(len(prompt.attachments[ref.id]) for ref in refs) <= _MAX_BYTES_ON_LOOP:
            return self._render(model, prompt)
        renderers = self.resources.renderers
        place = renderers.request(self.payer.tenant, self.payer.user)
        try:
            await place.granted.wait()
            # Not on the default limiter, which the host's threads may have filled.
            limiter = anyio.CapacityLimiter(1)
            return await anyio.to_thread.run_sync(self._render, model, prompt, limiter=limiter)
        finally:
            renderers.release(place)

    async def _attempt(
        self,
        model: Model,
        prompt: Prompt,
        call: LlmCall | Prompt,
        sink: ReplySink,
        retry_outages: bool,
        divert_scope: anyio.CancelScope | None,
    ) -> Completion:
        resources, payer = self.resources, self.payer
        tokens = (
            estimate_prompt(model, call)
            if isinstance(call, Prompt)
            else estimate_tokens(model, call)
        )
        async with (
            resources.pool.slot_released(),
            resources.limits.acquire(
                model,
                tokens,
                payer.tenant,
                payer.user,
                self.priority,
                can_fall_back=not retry_outages,
            ) as permit,
        ):
            await resources.quotas.check(payer.tenant, payer.user)
            if isinstance(call, Prompt):
                call = await self._render_with_bytes(model, call)
            if divert_scope is not None:
                # The call may have been diverted just as it got its slot. Once it has started it
                # must not be diverted, since it may stream text.
                await checkpoint_if_cancelled()
                resources.calls_to(model.endpoint).divertible.pop(divert_scope, None)
            sink.call_started()
            try:
                completion = await self._run_and_count(model, prompt, call, sink)
            except EmptyReplyError as error:
                if not self._is_accepted_silence(completion := error.completion):
                    raise
            permit.record_completion(completion)
        if is_empty(completion.message) and not self._is_accepted_silence(completion):
            raise ModelError("The model's reply was empty.", kind=ErrorKind.INCOMPLETE)
        return completion

    async def _run_and_count(
        self, model: Model, prompt: Prompt, call: LlmCall, sink: ReplySink
    ) -> Completion:
        before, observers = sink.received, self.resources.observers
        watch = observers.watch_model_call(self.payer, model.endpoint.model)

        def count(outcome: Completion | BaseException) -> None:
            cost = cost_of(outcome, sink.received - before, partial(prompt_tokens, prompt))
            self.resources.meter.count(self.payer, model.endpoint.model, cost)
            if watch:
                watch.end(call_outcome(outcome))

        try:
            with within(watch):
                completion = await self.resources.workers.run(model, call, sink)
        except BaseException as error:
            count(error)
            raise
        count(completion)
        return completion

    def _is_accepted_silence(self, completion: Completion) -> bool:
        # Any other finish reason means that something was lost, such as a malformed call.
        return self.accepts_silence and completion.finish_reason == "stop"
