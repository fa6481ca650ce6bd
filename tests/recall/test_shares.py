"""No tenant takes the threads or the memory of search from another."""

import threading

import anyio
import pytest

from runtime import Agent, Limits, open_runtime
from runtime.recall.eviction import Held, to_evict
from runtime.recall.index import LARGE_BUILD, Index
from runtime.recall.shares import BUILDS, BUILDS_OF_TENANT, THREADS, THREADS_OF_TENANT, Shares
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session, texts

pytestmark = pytest.mark.anyio


def test_the_tenant_that_holds_most_loses_its_least_recently_used_idle_index():
    held = [Held("quiet", 2, False), Held("heavy", 2, True), *[Held("heavy", 2, False)] * 4]
    assert to_evict(held, 12) == []
    assert to_evict(held, 8) == [2, 3]


def test_equal_tenants_go_by_age_and_only_the_latest_oversized_index_stays():
    assert to_evict([Held(tenant, 5, False) for tenant in "cab"], 10) == [0]
    assert to_evict([Held("a", 11, False), Held("b", 11, False), Held("c", 9, False)], 10) == [0]


async def test_a_tenants_many_searches_do_not_evict_anothers_index():
    class Watched(MemoryStorage):
        async def turns(self, *span):
            reads.append(span)
            return await super().turns(*span)

    reads, limits = [], Limits(max_indexed_passages=500)
    async with open_runtime(Agent(ScriptedModel()), storage=Watched(), limits=limits) as rt:
        for tenant, name in [("quiet", "u1"), *(("heavy", f"u{n}") for n in range(10))]:
            await session(rt, tenant=tenant, user=name).append(dialogue(10))
            await rt.scope(tenant, name).search("q1")
        assert rt.statistics().recall.passages == 80
        reads.clear()
        assert await rt.scope("quiet", "u1").search("q1")
        assert reads == []


async def test_a_tenant_whose_work_hangs_leaves_threads_to_others():
    shares, release = Shares(), threading.Event()
    heavy, quiet = shares.of("heavy"), shares.of("quiet")
    async with anyio.create_task_group() as tasks:
        for _ in range(2 * THREADS):
            tasks.start_soon(heavy.run, release.wait)
        try:
            await anyio.wait_all_tasks_blocked()
            assert shares._threads.borrowed_tokens == THREADS_OF_TENANT
            assert await quiet.run(lambda: "served") == "served"
        finally:
            release.set()


async def test_a_tenants_large_builds_take_turns_and_hold_up_no_other_search(monkeypatch):
    read, building, both_began, release = Index._read, [], anyio.Event(), anyio.Event()

    async def held_up(index, indexed, record):
        if record.key.conversation == "slow":
            building.append(record.key)
            if len(building) == BUILDS_OF_TENANT:
                both_began.set()
            await release.wait()
        await read(index, indexed, record)

    monkeypatch.setattr(Index, "_read", held_up)
    async with (
        open_runtime(Agent(ScriptedModel()), storage="memory://") as rt,
        anyio.create_task_group() as tasks,
    ):
        for n in range(BUILDS):
            await session(rt, "slow", "heavy", f"u{n}").append(dialogue(LARGE_BUILD + 1))
            tasks.start_soon(rt.scope("heavy", f"u{n}").search, "q1")
        await both_began.wait()
        for tenant, turns in (("quiet", LARGE_BUILD + 1), ("heavy", 1)):
            await session(rt, tenant=tenant, user="other").append(dialogue(turns))
            assert texts(await rt.scope(tenant, "other").search("q1")) == ["q1"]
        began = len(building)
        release.set()
    assert (began, len(building)) == (BUILDS_OF_TENANT, BUILDS)
