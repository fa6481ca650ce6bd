"""Tenants' limits, where `Limits.tenants` is a function: look them up, and keep the answers.

While a runtime is open, a `TenantPlans` stands in its limits for that function. Whatever needs a
tenant's limit calls `limit_of`, which reads the latest answer and never waits. Only admission waits
for a lookup, and it holds no slot or place meanwhile.

- A tenant has at most one lookup under way, in a task of its own, so none waits for another's.
- An answer is asked for again at its first use after `MAX_AGE`. If that fails, the old one stands.
- A tenant with no answer is refused, since `default_tenant` might lift its caps. The scheduler
  holds its model calls back while a lookup is under way.
"""

import inspect
import logging
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import copy_context
from math import inf
from typing import Any

import anyio
from anyio.abc import TaskGroup

from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import OverloadedError
from runtime.values.limits import Limits, TenantLimit

logger = logging.getLogger("runtime")

# These are in seconds.
MAX_AGE = 5.0
TIMEOUT = 5.0
# How long a turn waits for a new answer when there is an old one.
PATIENCE = 0.5
RETRY_AFTER = 1.0

_MAX_PLANS = 50_000
# A sync function that hangs keeps its thread, so those are bounded, abandoned ones included.
_MAX_THREADS = 256
_MAX_THREADS_OF_TENANT = 2


class _Plan:
    __slots__ = ("asked_at", "expires_at", "has_failed", "limit", "lookup", "threads")

    def __init__(self) -> None:
        self.limit: TenantLimit | None = None
        self.asked_at = self.expires_at = -inf
        self.has_failed = False
        # The lookup that is under way. It is set when that ends.
        self.lookup: anyio.Event | None = None
        self.threads: set[object] = set()


class TenantPlans:
    def __init__(self, function: Callable[[str], Any], limits: Limits, tasks: TaskGroup) -> None:
        self.function = function
        self._default = limits.default_tenant
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._tasks: TaskGroup | None = tasks
        # A lookup serves many requests, so it must not see one's context variables.
        self._context = copy_context()
        self._plans: OrderedDict[str, _Plan] = OrderedDict()
        # Open turns, tasks and jobs each need their tenant's plan to stay.
        self._max_plans = _MAX_PLANS + 2 * limits.max_pending
        self._subscribers: list[Callable[[str], None]] = []
        self._threads: set[object] = set()
        self._threads_lock = threading.Lock()
        self._thread_limiter = anyio.CapacityLimiter(_MAX_THREADS // 2)

    def __call__(self, tenant: str) -> TenantLimit:
        plan = self._plans.get(tenant)
        return (plan and plan.limit) or self._default

    def subscribe(self, on_change: Callable[[str], None]) -> None:
        """`on_change` is told the tenant whenever a lookup ends."""
        self._subscribers.append(on_change)

    def is_awaited(self, tenant: str) -> bool:
        """Whether the tenant has no answer yet, and one may be on its way."""
        plan = self._plans.get(tenant)
        return plan is not None and plan.limit is None and plan.lookup is not None

    def refresh(self, tenant: str) -> _Plan:
        """Start a lookup if one is due."""
        plans, now = self._plans, anyio.current_time()
        if (plan := plans.get(tenant)) is None:
            plan = plans[tenant] = _Plan()
            if len(plans) > self._max_plans:
                plans.popitem(last=False)
        plans.move_to_end(tenant)
        if plan.lookup is None and now >= plan.expires_at and self._tasks is not None:
            plan.lookup, plan.asked_at = anyio.Event(), now
            self._context.run(self._tasks.start_soon, self._look_up, tenant, plan, plan.lookup)
        return plan

    async def wait_for(self, tenant: str) -> None:
        """Return when the tenant's answer is as fresh as it can be had. It may have none."""
        plan = self.refresh(tenant)
        if plan.lookup is None:
            return
        if plan.limit is None:
            await plan.lookup.wait()
        elif not plan.has_failed:
            with anyio.CancelScope(deadline=plan.asked_at + PATIENCE):
                await plan.lookup.wait()

    def check_known(self, tenant: str) -> None:
        if self.refresh(tenant).limit is None:
            raise OverloadedError(
                "This tenant's limits could not be looked up. Try again shortly.", RETRY_AFTER
            )

    async def _look_up(self, tenant: str, plan: _Plan, ended: anyio.Event) -> None:
        try:
            with anyio.move_on_after(TIMEOUT) as scope, contain_cancellation():
                answer = await self._ask(tenant, plan)
            if scope.cancelled_caught:
                raise TimeoutError(f"It gave no answer in {TIMEOUT:g} s.")
            if not isinstance(answer, TenantLimit | None):
                raise TypeError(f"Return a TenantLimit or None, not {type(answer).__name__}.")
            plan.limit, plan.has_failed = answer or self._default, False
        except (Exception, SystemExit):
            if not plan.has_failed:
                logger.exception("The function of Limits.tenants failed for %r", tenant)
            plan.has_failed = True
        finally:
            plan.expires_at = anyio.current_time() + (MAX_AGE if plan.limit else RETRY_AFTER)
            plan.lookup = None
            ended.set()
        for on_change in self._subscribers:
            on_change(tenant)

    async def _ask(self, tenant: str, plan: _Plan) -> object:
        if self._is_async:
            return await self.function(tenant)
        # A tenant that is failing never waits for the limiter, which is kept for the others.
        limiter = anyio.CapacityLimiter(1) if plan.has_failed else self._thread_limiter
        answer = await anyio.to_thread.run_sync(
            self._ask_on_thread, tenant, plan, abandon_on_cancel=True, limiter=limiter
        )
        # A sync function, such as a lambda, can return a coroutine.
        return await answer if inspect.isawaitable(answer) else answer

    def _ask_on_thread(self, tenant: str, plan: _Plan) -> object:
        token, most = object(), _MAX_THREADS // 2 if plan.has_failed else _MAX_THREADS
        with self._threads_lock:
            if len(plan.threads) >= _MAX_THREADS_OF_TENANT or len(self._threads) >= most:
                raise RuntimeError("Too many earlier lookups have not returned.")
            plan.threads.add(token)
            self._threads.add(token)
        try:
            return self.function(tenant)
        finally:
            plan.threads.remove(token)
            self._threads.remove(token)

    def close(self) -> None:
        self._tasks = None


@asynccontextmanager
async def open_plans(limits: Limits) -> AsyncIterator[Limits]:
    """Give the limits that the parts of a runtime or a pool are to be built with."""
    if isinstance(limits.tenants, Mapping):
        yield limits
        return
    try:
        async with anyio.create_task_group() as tasks:
            plans = TenantPlans(limits.tenants, limits, tasks)
            try:
                yield limits.model_copy(update={"tenants": plans})
            finally:
                plans.close()
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None  # Lookups raise nothing, so it is the body's.


def plans_of(limits: Limits) -> TenantPlans | None:
    return limits.tenants if isinstance(limits.tenants, TenantPlans) else None


def limit_of(limits: Limits, tenant: str) -> TenantLimit:
    tenants: Any = limits.tenants
    limit: TenantLimit = (
        tenants(tenant)
        if type(tenants) is TenantPlans
        else tenants.get(tenant, limits.default_tenant)
    )
    return limit


def as_given(limits: Limits) -> Limits:
    plans = plans_of(limits)
    return limits if plans is None else limits.model_copy(update={"tenants": plans.function})
