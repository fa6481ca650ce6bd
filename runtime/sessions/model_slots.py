"""The slots of a handler's own model calls.

Frameworks enter and leave a slot in callbacks and generators, so the two may happen in different
tasks, and the second may never come. The turn therefore releases what is left when its body ends.

A slot in which no usage was reported is charged an estimate, but only when the body ends: a handler
may report the usage of several calls at once, outside their slots.
"""

from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self

from runtime.agent.call_limits import Permit
from runtime.agent.caller import ModelCaller
from runtime.errors import InvalidInputError
from runtime.metering.estimates import estimated, is_reported, prompt_tokens, was_refused
from runtime.metering.observers import Watch, call_outcome
from runtime.sessions.journal import TurnJournal
from runtime.values.charges import Figures
from runtime.values.limits import RateLimit
from runtime.values.messages import NO_USAGE, PromptMessage, Role, Usage
from runtime.values.model import Completion, Endpoint, Prompt
from runtime.values.observing import CallOutcome

# The slot that this task entered last, or the task that started it. It is never reset, since the
# slot may be left elsewhere. It holds a token, so that a copy of it keeps no turn alive.
_latest: ContextVar[object] = ContextVar("runtime.model_slot", default=None)
_NO_MESSAGE = PromptMessage(Role.ASSISTANT, "")


class Target(NamedTuple):
    endpoint: Endpoint
    rate_limit: RateLimit | None


class TurnSlots:
    def __init__(self, caller: ModelCaller, journal: TurnJournal) -> None:
        self.caller = caller
        self.journal = journal
        self.waiting = 0
        self.held: dict[object, AsyncExitStack] = {}
        # How often usage was reported outside a slot. That covers the slots entered before it.
        self.reports = 0
        self.unreported: dict[object, tuple[str, Figures]] = {}

    @property
    def is_inside_one(self) -> bool:
        return _latest.get() in self.held

    def give_way_if_asked(self) -> None:
        if not self.held:
            self.journal.give_way_if_asked()

    def report_usage(self, usage: Usage, model: str) -> None:
        if self.add_usage(usage, model, calls=1):
            self.reports += 1
            self.unreported.clear()

    def add_usage(self, usage: Usage, model: str, calls: int) -> bool:
        """Return whether it has any tokens."""
        if not (isinstance(usage, Usage) and isinstance(model, str)):
            raise InvalidInputError("Usage must be a Usage, and a model's name a str.")
        counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens
        if not all(type(count) is int and 0 <= count < 2**31 for count in counts):
            raise InvalidInputError(f"Tokens must be whole numbers from 0 to 2**31, not {usage}.")
        self.journal.unstored_usage += usage
        if has_tokens := is_reported(usage):
            self.count(model, Figures(calls, *counts))
        return has_tokens

    def count(self, model: str, cost: Figures) -> None:
        self.caller.resources.meter.count(self.caller.payer, model, cost)

    async def release_all(self) -> None:
        try:
            while self.held:
                await self.held.popitem()[1].aclose()
        finally:
            while self.unreported:
                self.count(*self.unreported.popitem()[1])


class TurnSlot:
    """A `ModelSlot`. If `tokens` was worked out from a `prompt`, it is too high for a bill."""

    def __init__(
        self, slots: TurnSlots, target: Target, tokens: int, prompt: Prompt | None
    ) -> None:
        self._slots = slots
        self._target = target
        self._tokens = tokens
        self._prompt = prompt
        self._token = object()
        self._permit: Permit | None = None
        self._used = NO_USAGE
        self._was_entered = False
        self._is_reported = False
        self._reports_before = self._received_before = 0

    async def __aenter__(self) -> Self:
        if self._was_entered:  # Two entries would share one token, and one would never be released.
            raise InvalidInputError("A slot is entered once. Call model_slot() for each call.")
        self._was_entered = True
        slots, caller = self._slots, self._slots.caller
        tenant, user, *_ = caller.payer
        if slots.is_inside_one:
            slots.journal.check_open()
            return self  # Waiting for a second slot would deadlock once the pool is full.
        slots.journal.begin_step()
        slots.give_way_if_asked()
        async with AsyncExitStack() as stack:
            slots.waiting += 1
            try:
                await stack.enter_async_context(caller.resources.pool.slot_released())
                self._permit = await stack.enter_async_context(
                    caller.resources.limits.acquire(
                        self._target, self._tokens, tenant, user, caller.priority
                    )
                )
                await caller.resources.quotas.check(tenant, user)
            finally:
                slots.waiting -= 1
            slots.journal.check_open()
            self._reports_before, self._received_before = slots.reports, slots.journal.log.received
            stack.push(self._estimate_if_unreported)
            model = self._target.endpoint.model
            if watch := caller.resources.observers.watch_model_call(caller.payer, model):
                stack.push(partial(self._end_watch, watch))
            slots.held[self._token] = stack.pop_all()
        _latest.set(self._token)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (stack := self._slots.held.pop(self._token, None)) is not None:
            await stack.__aexit__(kind, error, traceback)

    def _end_watch(
        self, watch: Watch[CallOutcome], kind: object, error: BaseException | None, _: object
    ) -> None:
        # Once the journal has stopped, it is the turn that releases a slot which was never left.
        was_cut = error is None and self._slots.journal.stop is not None and not self._is_reported
        watch.end(CallOutcome("cancelled") if was_cut else call_outcome(error, self._used))

    def _estimate_if_unreported(self, kind: object, error: BaseException | None, _: object) -> None:
        slots, model = self._slots, self._target.endpoint.model
        if self._is_reported or slots.reports > self._reports_before:
            return
        received = slots.journal.log.received - self._received_before
        if error is not None and not received and was_refused(error):
            slots.count(model, Figures(calls=1))
        else:
            asked = self._tokens if self._prompt is None else prompt_tokens(self._prompt)
            slots.unreported[self._token] = model, estimated(asked, received)

    def report_usage(self, usage: Usage) -> None:
        slots, model = self._slots, self._target.endpoint.model
        if self._permit is None:  # It shares an outer slot, which must not be estimated as well.
            slots.report_usage(usage, model)
        elif slots.add_usage(usage, model, calls=int(not self._is_reported)):
            self._is_reported = True
            slots.unreported.pop(self._token, None)
        self._used += usage
        if self._permit is not None and self._token in self._slots.held:
            self._permit.record_completion(Completion(_NO_MESSAGE, "stop", self._used))
