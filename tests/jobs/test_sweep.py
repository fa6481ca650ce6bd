"""The summarizer's and the indexer's sweeps, on a virtual clock."""

import anyio
import pytest

from runtime import Agent, Limits, Recall, RollingSummary, TenantLimit, open_runtime
from runtime.jobs import indexer, summarizer
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import dialogue
from tests.recall.kit import Topics

pytestmark = pytest.mark.trio

HOURLY = TenantLimit(requests_per_minute=1 / 60)


@pytest.fixture(autouse=True)
def _no_threads_and_small_pages(monkeypatch):
    """The clock would jump while a thread works."""

    async def run_here(work, *args, **options):
        await anyio.lowlevel.checkpoint()
        return work(*args)

    monkeypatch.setattr(anyio.to_thread, "run_sync", run_here)
    monkeypatch.setattr("runtime.jobs.sweep.PAGE", 4)


def memory(writer=None):
    return RollingSummary(model=writer, max_messages=2, keep_messages=1)


async def leave_behind(storage, tenant, count, prefix="s"):
    """Store sessions that have no summary and no vectors. Each begins with its own name."""
    async with open_runtime(Agent(ScriptedModel("a"), memory=memory()), storage=storage) as rt:
        for n in range(count):
            chat = rt.scope(tenant, "u").session(f"{prefix}{n}")
            await chat.append([{"role": "user", "content": f"<{tenant} {prefix}{n}>"}])
            await chat.append(dialogue(2))
            await chat.send("cut")


class Summaries:
    interval = summarizer.SWEEP_INTERVAL

    def __init__(self, delay=0):
        self.writer = ScriptedModel("S", delay=delay)
        self.agent = Agent(ScriptedModel(), memory=memory(self.writer))

    def count(self, tenant):
        return sum(f"<{tenant} " in prompt.messages[-1].text for prompt in self.writer.prompts)


class Vectors:
    interval = indexer.SWEEP_INTERVAL

    def __init__(self):
        self.topics = Topics()
        self.agent = Agent(ScriptedModel(), recall=Recall(embeddings=self.topics))

    def count(self, tenant):
        return sum(f"<{tenant} " in text for text in self.topics.texts)


@pytest.mark.parametrize("slots", [4, 256])
@pytest.mark.parametrize("kind", [Summaries, Vectors])
async def test_rate_limited_tenants_hold_up_no_other_tenants_sweep(autojump_clock, kind, slots):
    storage, job = MemoryStorage(), kind()
    for tenant in "abcde":
        await leave_behind(storage, tenant, 20 if tenant == "a" else 6)
    await leave_behind(storage, "quiet", 9)
    limits = Limits(max_concurrency=slots, tenants=dict.fromkeys("abcde", HOURLY))
    async with open_runtime(job.agent, storage=storage, limits=limits):
        await anyio.sleep(1)
        assert (job.count("a"), job.count("quiet")) == (1, 9)
        await leave_behind(storage, "quiet", 2, prefix="later")
        await anyio.sleep(job.interval)
        assert (job.count("a"), job.count("quiet")) == (1, 11)


@pytest.mark.parametrize("kind", [Summaries, Vectors])
async def test_a_rate_limited_tenant_is_caught_up_with_and_pays_once(autojump_clock, kind):
    storage, job = MemoryStorage(), kind()
    await leave_behind(storage, "a", 10)
    limits = Limits(default_tenant=TenantLimit(requests_per_minute=60))
    async with open_runtime(job.agent, storage=storage, limits=limits):
        await anyio.sleep(15)
    assert job.count("a") == 10


async def test_a_page_that_a_rate_limit_cuts_short_goes_on_where_it_stopped(autojump_clock):
    job, limits = Vectors(), Limits(default_tenant=TenantLimit(requests_per_minute=60))
    async with open_runtime(job.agent, storage="memory://", limits=limits) as rt:
        chat = rt.scope("a", "u").session("long")
        await chat.append(dialogue(120))
        await chat.wait_until_indexed()
    assert job.topics.texts == [each["content"] for each in dialogue(120)]


@pytest.mark.parametrize(("tenants", "each"), [("a", 4), ("ab", 2), ("abcde", 1)])
async def test_tenants_divide_a_sweeps_jobs_equally(autojump_clock, monkeypatch, tenants, each):
    monkeypatch.setattr(summarizer, "SWEEP_AT_ONCE", 4)
    storage, job = MemoryStorage(), Summaries(delay=10)
    for tenant in tenants:
        await leave_behind(storage, tenant, 12)
    async with open_runtime(job.agent, storage=storage) as rt:
        await anyio.sleep(15)
        running = [work.running for work in rt.statistics().pool.tenants.values()]
    assert running == [each] * len(tenants)


async def test_a_sweep_visits_a_bounded_number_of_tenants_at_once(autojump_clock, monkeypatch):
    monkeypatch.setattr("runtime.jobs.sweep.MAX_VISITS", 2)
    storage, job = MemoryStorage(), Summaries(delay=1)
    for tenant in "abcde":
        await leave_behind(storage, tenant, 1)
    async with open_runtime(job.agent, storage=storage):
        await anyio.sleep(5)
    assert (job.writer.peak, len(job.writer.prompts)) == (2, 5)


async def test_a_sweep_is_bounded_and_the_next_goes_on_from_it(autojump_clock, monkeypatch):
    monkeypatch.setattr(summarizer, "SWEEP_SIZE", 4)
    storage, asked = MemoryStorage(), []
    await leave_behind(storage, "a", 18)
    await leave_behind(storage, "b", 1)

    def without_summaries(key):
        asked.append(key.tenant)
        return Agent(ScriptedModel())

    async with open_runtime(without_summaries, storage=storage):
        await anyio.sleep(1)
        for count in (8, 16, 18):
            assert (asked.count("a"), asked.count("b")) == (count, 1)
            await anyio.sleep(summarizer.SWEEP_INTERVAL)


async def test_a_tenants_leases_do_not_queue_in_storage_ahead_of_anothers(autojump_clock):
    class OneWriter(MemoryStorage):
        async def take_lease(self, *args):
            async with writer:
                await anyio.sleep(1)
            return await super().take_lease(*args)

    storage, job, writer = OneWriter(), Summaries(), anyio.Lock()
    async with (
        open_runtime(job.agent, storage=storage) as rt,
        anyio.create_task_group() as tasks,
    ):
        for tenant, count in (("noisy", 30), ("quiet", 1)):
            for n in range(count):
                chat = rt.scope(tenant, "u").session(str(n))
                await chat.append(dialogue(5))
                tasks.start_soon(chat.summarize)
        await chat.summarize()
        assert anyio.current_time() < 10
