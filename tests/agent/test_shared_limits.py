"""Rate limits through a real Redis. A wait is shown by order, or by a rate too slow to sit out."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

from runtime import Agent, Fallback, Limits, ModelError, RateLimit, TenantLimit, open_runtime
from runtime.agent.shared_limits import SharedPermit
from runtime.storage.redis import sidecar
from runtime.testing import ScriptedModel
from tests.databases import running
from tests.kit import session

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def redis(server_of):
    return server_of("redis").new_database()


@pytest.fixture(autouse=True)
def refusals(monkeypatch):
    """Gives a function that waits until Redis has refused that many more times."""
    # A busy machine must not look like a slow Redis.
    monkeypatch.setattr("runtime.storage.redis.sidecar.PATIENCE", 10)
    take, waits = SharedPermit.take, []

    async def counted(self, process):
        answer = await take(self, process)
        waits.extend(answer[:1] if answer[0] else ())
        return answer

    async def wait(count=2):
        count += len(waits)
        while len(waits) < count:  # noqa: ASYNC110
            await anyio.sleep(0.01)

    monkeypatch.setattr(SharedPermit, "take", counted)
    return wait


@asynccontextmanager
async def runtimes(model, redis, *storages, **limits):
    options = {"redis": redis, "limits": Limits(shutdown_grace=0, **limits)}
    async with AsyncExitStack() as stack:
        opened = [
            await stack.enter_async_context(open_runtime(Agent(model), storage=each, **options))
            for each in storages
        ]
        with anyio.fail_after(30):
            yield opened


@pytest.mark.parametrize("of_tenant", [False, True])
@pytest.mark.parametrize(
    "cap", [{"max_in_flight": 1}, {"requests_per_minute": 0.1}, {"tokens_per_minute": 1}]
)
async def test_a_call_in_one_process_holds_back_another(sqlite, redis, refusals, cap, of_tenant):
    model = ScriptedModel(
        [[anyio.Event()], "ok"], rate_limit=None if of_tenant else RateLimit(**cap)
    )
    tenants = {"acme": TenantLimit(**cap)} if of_tenant else {}
    async with runtimes(model, redis, sqlite, sqlite, tenants=tenants) as (one, two):
        first = await session(one, "a").start("Hi")
        await model.wait_for_calls(1)
        second = await session(two, "b").start("Hi")
        await refusals()
        assert len(model.calls) == 1
        assert two.pool.statistics().running == 0
        if of_tenant:
            await session(two, tenant="other").send("Hi")
        elif "max_in_flight" in cap:
            await first.cancel()
            await second.result()


async def test_reported_usage_frees_the_shared_budget(sqlite, redis):
    model = ScriptedModel(max_tokens=10**9, rate_limit=RateLimit(tokens_per_minute=10**6))
    async with runtimes(model, redis, sqlite, sqlite) as (one, two):
        await session(one).send("Hi")
        assert (await session(two).send("Hi")).text == "You said: Hi"


async def test_a_429_pauses_every_process(sqlite, redis, refusals):
    model = ScriptedModel([ModelError("Slow.", kind="rate_limit", retryable=True, retry_after=100)])
    async with runtimes(model, redis, sqlite, sqlite) as (one, two):
        with pytest.raises(ModelError):
            await session(one).send("Hi")
        await one._parts.followers._relay._sidecar.ask("ping")
        await session(two).start("Hi")
        await refusals()
        assert len(model.calls) == 1


async def test_a_call_that_can_fall_back_does_not_sit_out_anothers_pause(sqlite, redis):
    busy = ModelError("Slow.", kind="rate_limit", retryable=True, retry_after=100)
    model = Fallback([ScriptedModel([busy, busy]), ScriptedModel("Spare", name="spare")])
    async with runtimes(model, redis, sqlite, sqlite) as both:
        for rt in both:
            assert (await session(rt).send("Hi")).text == "Spare"


async def test_a_backlog_delays_no_other_tenant_here_or_elsewhere(sqlite, redis, refusals):
    go = anyio.Event()
    model = ScriptedModel(lambda prompt: [go, "ok"], rate_limit=RateLimit(max_in_flight=1))
    async with runtimes(model, redis, sqlite, sqlite) as (one, two):
        turns = [await session(one, f"s{n}").start("bulk") for n in range(20)]
        turns.append(await session(one, tenant="near").start("near"))
        turns.append(await session(two, tenant="far").start("far"))
        await refusals(20)
        go.set()
        for turn in turns:
            await turn.result()
    assert {"near", "far"} <= {prompt.messages[-1].text for prompt in model.prompts[:6]}
    assert model.peak == 1


async def test_databases_that_share_a_redis_share_no_limit(sqlite, redis):
    model = ScriptedModel(rate_limit=RateLimit(requests_per_minute=0.1))
    async with runtimes(model, redis, sqlite, f"{sqlite}2") as (one, two):
        await session(one).send("one")
        await session(two).send("two")
    assert [len(prompt.messages) for prompt in model.prompts] == [1, 1]


async def test_waiting_calls_go_on_when_redis_dies(sqlite, redis, refusals):
    model = ScriptedModel([[anyio.Event()], "ok"], rate_limit=RateLimit(max_in_flight=1))
    with running("redis") as server:
        async with runtimes(model, server.new_database(), sqlite, sqlite) as (one, two):
            await session(one, "a").start("Hi")
            await model.wait_for_calls(1)
            waiting = await session(two, "b").start("Hi")
            await refusals()
            server.stop()
            assert (await waiting.result()).text == "ok"


async def test_the_lease_of_a_dead_process_expires(sqlite, redis, monkeypatch):
    monkeypatch.setattr(
        sidecar, "_SCRIPT", sidecar._SCRIPT.replace("now + LEASE_LIFE", "now + 0.1")
    )
    monkeypatch.setattr("runtime.agent.shared_limits._RENEW_INTERVAL", 3600)
    model = ScriptedModel([[anyio.Event()], "ok"], rate_limit=RateLimit(max_in_flight=1))
    async with runtimes(model, redis, sqlite, sqlite) as (one, two):
        await session(one, "a").start("Hi")
        await model.wait_for_calls(1)
        with anyio.fail_after(10):
            assert (await session(two, "b").send("Hi")).text == "ok"


@pytest.mark.parametrize("down", [False, True])
async def test_a_tenant_that_the_pool_holds_back_delays_no_other(sqlite, redis, down):
    # Its process remembers what the tenant has spent, and Redis does not.
    model = ScriptedModel(rate_limit=RateLimit(max_in_flight=5))
    tenants = {"acme": TenantLimit(requests_per_minute=0.1)}
    with running("redis") as server:
        async with runtimes(model, server.new_database(), sqlite, tenants=tenants) as (rt,):
            await session(rt, "a").send("Hi")
            server.stop() if down else server.execute("FLUSHALL")
            await session(rt, "b").start("Hi")
            while not rt.pool.statistics().waiting:  # noqa: ASYNC110
                await anyio.sleep(0.01)
            with anyio.fail_after(5):
                assert (await session(rt, tenant="other").send("Hi")).text == "You said: Hi"
