"""The pool against scripted models, on a virtual clock."""

import random
from collections import Counter, deque

import pytest
import trio

from runtime.agent.call_limits import LocalLimits
from runtime.errors import ModelError
from runtime.pool.dispatcher import open_dispatcher
from runtime.values.limits import Limits, Priority, RateLimit
from runtime.values.messages import Usage
from runtime.values.model import Completion, LlmCall
from tests.scheduler.simulation import A, B

pytestmark = pytest.mark.trio


@pytest.fixture(autouse=True)
def _seeded_order(monkeypatch):
    """trio shuffles its tasks, which decides which call is the unluckiest."""
    monkeypatch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr("trio._core._run._r", random.Random(0))


class Model:
    """`wait(now)` is how long the server would make a request wait; it refuses unless that is 0."""

    def __init__(self, length, endpoint=A, rate_limit=None, wait=None, hints=True, tokens=0):
        self.length, self.endpoint, self.rate_limit = length, endpoint, rate_limit
        self.wait, self.hints, self.tokens = wait, hints, tokens
        self.starts = []
        self.jitter = random.Random(1)

    async def run(self, call, connections, sink):
        self.starts.append(trio.current_time())
        if self.wait:
            await trio.sleep(self.jitter.uniform(0.005, 0.01))
            if wait := self.wait(trio.current_time()):
                await trio.sleep(0.02)
                raise ModelError("429", kind="rate_limit", retry_after=wait if self.hints else None)
        await trio.sleep(self.length)
        return Completion(None, "stop", Usage(self.tokens))


def bucket(allowed, period):
    full_at = 0.0

    def wait(now):
        nonlocal full_at
        after = max(full_at, now) + period / allowed
        if after - now > period + 1e-9:
            return after - now - period
        full_at = after
        return 0

    return wait


def sliding(allowed, period):
    seen = deque(maxlen=allowed)

    def wait(now):
        if len(seen) == allowed and seen[0] + period > now:
            return seen[0] + period - now
        seen.append(now)
        return 0

    return wait


def fixed(allowed, period):
    seen = Counter()

    def wait(now):
        seen[now // period] += 1
        return period - now % period if seen[now // period] > allowed else 0

    return wait


def running(slots):
    return open_dispatcher(Limits(max_concurrency=slots))


async def call(pool, model, tenant="t", tokens=0):
    async with LocalLimits(pool.slots).acquire(model, tokens, tenant, "u", Priority.MEDIUM) as slot:
        slot.record_completion(await model.run(LlmCall("s", ""), None, None))


async def complete(model, calls, tokens=0):
    """Retry each call until it succeeds. Return the 429s that each saw."""
    refusals = [0] * calls

    async def retry(n):
        while True:
            try:
                return await call(pool, model, f"t{n % 3}", tokens)
            except ModelError:
                refusals[n] += 1

    async with running(256) as pool, trio.open_nursery() as nursery:
        for n in range(calls):
            nursery.start_soon(retry, n)
    assert pool.slots.statistics().throttled == sum(refusals)
    return refusals


async def test_a_flood_delays_another_tenant_by_one_call_at_most(autojump_clock):
    flood, quiet = Model(0.2), Model(0.2)
    async with running(20) as pool, trio.open_nursery() as nursery:
        for _ in range(500):
            nursery.start_soon(call, pool, flood, "flood")
        for _ in range(5):
            await trio.sleep(0.31)
            asked = trio.current_time()
            await call(pool, quiet, "quiet")
            assert quiet.starts[-1] - asked <= 0.2
    assert trio.current_time() <= 1.2 * 5


@pytest.mark.parametrize("server", [bucket, sliding, fixed])
@pytest.mark.parametrize(("allowed", "period"), [(20, 1), (300, 60)])
@pytest.mark.slow
async def test_a_configured_rate_is_nearly_reached_and_seldom_refused(
    autojump_clock, server, allowed, period
):
    limit = RateLimit(requests_per_minute=allowed * 60 / period)
    refusals = await complete(Model(1, rate_limit=limit, wait=server(allowed, period)), 1000)
    assert sum(refusals) < 10
    assert trio.current_time() < 1.1 * 1000 * period / allowed


async def test_large_calls_stay_within_a_window_of_tokens(autojump_clock):
    limit = RateLimit(tokens_per_minute=10_000)
    model = Model(1, rate_limit=limit, wait=sliding(3, 60), tokens=3000)
    assert not any(await complete(model, 30, tokens=3000))


@pytest.mark.parametrize("hints", [True, False])
@pytest.mark.parametrize("server", [bucket, sliding, fixed])
@pytest.mark.parametrize(("allowed", "period"), [(20, 1), (300, 60), (20, 60)])
@pytest.mark.slow
async def test_an_unknown_rate_is_found_with_few_retries(
    autojump_clock, server, allowed, period, hints
):
    refusals = await complete(Model(1, wait=server(allowed, period), hints=hints), 1000)
    assert max(refusals) <= (4 if hints else 8)
    assert trio.current_time() < 1.7 * 1000 * period / allowed


@pytest.mark.parametrize("limit", [RateLimit(max_in_flight=2), RateLimit(requests_per_minute=1)])
async def test_a_stuck_endpoint_does_not_delay_the_same_users_calls_to_another(
    autojump_clock, limit
):
    stuck, healthy = Model(1e6, rate_limit=limit), Model(1, endpoint=B)
    async with running(4) as pool, trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(call, pool, stuck)
        await trio.sleep(1)
        for _ in range(5):
            await call(pool, healthy)
        nursery.cancel_scope.cancel()
    assert healthy.starts == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("hint", "pause"), [(7, 7), (3600, 120), (float("nan"), 1)])
async def test_a_429_pauses_the_endpoint_and_calls_resume_gradually(autojump_clock, hint, pause):
    model = Model(100)
    async with running(50) as pool:
        with pytest.raises(ModelError):
            await call(pool, Model(0, wait=lambda now: hint))
        refused = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(call, pool, model)
            await trio.sleep(0.5)
            assert (pool.slots.statistics().running, pool.slots.statistics().waiting) == (0, 20)
    assert model.starts[0] == pytest.approx(refused + pause)
    assert model.starts[-1] > model.starts[0] + 4


async def test_reported_usage_is_charged_in_place_of_the_estimate(autojump_clock):
    model = Model(0, rate_limit=RateLimit(tokens_per_minute=100), tokens=100)
    async with running(1) as pool:
        await call(pool, model, tokens=1)
        await call(pool, model, tokens=1)
    assert 60 <= model.starts[-1] < 65


async def test_statistics_count_waiting_and_an_idle_pool_sets_no_timer(autojump_clock):
    model = Model(2, rate_limit=RateLimit(requests_per_minute=600))
    async with running(1) as pool, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(call, pool, model)
        await trio.sleep(3)
        seen = pool.slots.statistics()
        for part in seen, seen.tenants["t"], seen.endpoints[A]:
            assert (part.running, part.waiting, part.started, part.waited) == (1, 1, 2, 2)
        await trio.sleep(10)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
        assert not pool.slots.statistics().tenants
