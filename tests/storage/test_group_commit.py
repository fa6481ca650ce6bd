"""Commits are bounded and fair, and a bulk write or a fault stays with its own session."""

import random
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import pytest

from runtime import Agent, SessionKey, StorageError, open_runtime
from runtime.storage.base import MAX_COMMIT_BYTES, Lane, Write
from runtime.storage.group_commit import GroupCommit
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.redis.backend import RedisStorage
from runtime.storage.session_writes import Append, Delete
from runtime.storage.sql import batch as sql_batch
from runtime.storage.urls import open_storage
from runtime.storage.writes import Accept
from runtime.testing import ScriptedModel
from tests.kit import dialogue, texts

pytestmark = pytest.mark.anyio

BULK = dialogue(1100)


def key(tenant, name="c"):
    return SessionKey(tenant, "u", "default", str(name))


@dataclass(frozen=True)
class Probe(Write):
    number: int = 0
    stored_bytes: int = 2048
    lane: Lane = Lane.ORDINARY

    def apply(self, ledger):
        return 1 / (self.number + 1)


class Recording(MemoryStorage):
    """Holds back the commits whose first write is of the class `held`."""

    def __init__(self, held=()):
        super().__init__()
        self.batches, self.held = [], held
        self.holding, self.go = anyio.Event(), anyio.Event()

    async def commit(self, process, writes):
        if isinstance(writes[0], self.held):
            self.holding.set()
            await self.go.wait()
        self.batches.append(writes)
        return await super().commit(process, writes)


@asynccontextmanager
async def committing(storage):
    commits = GroupCommit(storage, 1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(commits.run)
        yield commits
        commits.close()


def runtime(storage):
    return open_runtime(Agent(ScriptedModel("a")), storage=storage)


async def test_a_burst_of_large_messages_is_spread_over_commits_that_others_share():
    storage = Recording()
    async with runtime(storage) as rt, anyio.create_task_group() as tasks:
        for tenant, text in (("noisy", "x" * 2**19), ("quiet", "hi")):
            for number in range(20):
                tasks.start_soon(rt.scope(tenant, "u").session(str(number)).send, text)
    asked = [[each for each in batch if isinstance(each, Accept)] for batch in storage.batches]
    sizes = [sum(len(each.question.text) for each in batch) for batch in asked]
    assert max(sizes) <= MAX_COMMIT_BYTES + 2**19
    assert sum(each.key.tenant == "quiet" for batch in asked[:3] for each in batch) == 20


async def test_a_tenant_with_many_small_writes_does_not_go_ahead_of_another():
    async with committing(storage := Recording()) as commits:
        for number in range(2000):
            commits.submit(Probe(key("noisy", number)))
        commits.submit(last := Probe(key("quiet")))
    assert last in storage.batches[0]


@pytest.mark.parametrize("others", [1, 20])
async def test_a_flood_gets_small_commits_for_a_while_after_another_tenants_write(
    monkeypatch, others
):
    monkeypatch.setattr("runtime.storage.write_queue.SHARED_BATCHES", 3)
    async with committing(storage := Recording()) as commits:
        for number in range(1000):
            commits.submit(Probe(key("noisy", number)))
        for number in range(others):
            commits.submit(Probe(key(f"quiet{number}")))
    first, *later = [len(batch) for batch in storage.batches]
    assert others < first <= others + 32
    assert later[:3] == [32, 32, 512]


async def test_a_tenant_that_is_alone_has_whole_commits():
    async with committing(storage := Recording()) as commits:
        for number in range(1000):
            commits.submit(Probe(key("acme", number)))
    assert [len(batch) for batch in storage.batches] == [512, 488]


@pytest.mark.parametrize("seed", range(5))
async def test_a_sessions_writes_keep_their_order_across_lanes_and_through_closing(seed):
    chance, heard = random.Random(seed), []
    async with committing(Recording()) as commits:
        commits.subscribe(lambda write, outcome: heard.append(write))
        for number in range(400):
            owner = key(chance.choice("abc"), chance.randrange(3))
            size, lane = chance.choice((2048, 2**19)), chance.choice(list(Lane)[:3])
            commits.submit(Probe(owner, number, size, lane))
            if chance.random() < 0.3:
                await anyio.lowlevel.checkpoint()
    assert len(heard) == 400
    for owner in {write.key for write in heard}:
        numbers = [write.number for write in heard if write.key == owner]
        assert numbers == sorted(numbers)


@pytest.mark.parametrize("held", [Append, Delete])
async def test_a_bulk_write_holds_up_only_its_own_session(held):
    storage = Recording(held)
    async with runtime(storage) as rt, anyio.create_task_group() as tasks:
        big = rt.scope("t", "u").session("big")
        tasks.start_soon(*((big.append, BULK) if held is Append else (big.delete,)))
        await storage.holding.wait()
        storage.held = ()
        tasks.start_soon(big.send, "after")
        await rt.scope("t", "u").session("small").send("q")
        await rt.scope("other", "u").session("big").append(BULK)
        assert await rt.erase_tenant("other") == 1
        assert await big.history() == []
        storage.go.set()
        await big.send("last")
        assert texts(await big.history(limit=2)) == ["after", "a", "last", "a"]


async def test_erasing_waits_for_the_owners_bulk_write():
    storage = Recording(Append)
    async with runtime(storage) as rt:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rt.scope("t", "u").session("big").append, BULK)
            await storage.holding.wait()
            tasks.start_soon(rt.erase_user, "t", "u")
            await anyio.wait_all_tasks_blocked()
            storage.go.set()
        assert await rt.scope("t", "u").sessions() == []


async def test_a_write_that_raises_fails_alone(database):
    async with open_storage(database) as storage, committing(storage) as commits:
        good, bad, also_good = (commits.submit(Probe(key("t", n), n)) for n in (0, -1, 1))
        with pytest.raises(StorageError, match="ZeroDivisionError"):
            await bad.wait()
        assert (await good.wait(), await also_good.wait()) == (1, 0.5)


async def test_a_subscriber_that_raises_fails_only_the_write_that_it_was_told_of():
    heard = []
    async with committing(MemoryStorage()) as commits:
        commits.subscribe(lambda write, outcome: 1 / write.number)
        commits.subscribe(lambda write, outcome: heard.append(write.number))
        commits.subscribe_to_failures(lambda key: heard.append("failure"))
        bad, good = (commits.submit(Probe(key("t"), number)) for number in (0, 1))
        with pytest.raises(StorageError, match="ZeroDivisionError"):
            await bad.wait()
        assert await good.wait() == 0.5
    assert heard == [0, "failure", 1]


async def test_bulk_appends_add_to_a_shorter_session_and_to_a_longer_one(database):
    parts = [dialogue(1), dialogue(1100, first=2), dialogue(300, first=1102)]
    async with runtime(database) as rt:
        chat = rt.scope("t", "u").session("c")
        await chat.append(parts[0][:1])
        await chat.append(parts[0][1:] + parts[1])
        await chat.append(parts[2])
        assert texts(await chat.history()) == [each["content"] for each in dialogue(1401)]


async def test_a_bulk_write_is_applied_off_the_loop_with_no_lock_held(database, monkeypatch):
    apply, began, go = Append.apply, threading.Event(), threading.Event()

    def slowly(write, ledger):
        began.set()
        assert go.wait(20)
        apply(write, ledger)

    async with runtime(database) as one, runtime(database) as two:
        chat = one.scope("t", "u").session("c")
        await chat.send("first")
        monkeypatch.setattr(Append, "apply", slowly)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat.append, BULK)
            await anyio.to_thread.run_sync(began.wait)
            await one.scope("t", "u").session("other").send("q")
            await two.scope("t", "u").session("c").send("meanwhile")
            go.set()
        expected = ["first", "a", "meanwhile", "a", *(each["content"] for each in BULK)]
        assert texts(await chat.history()) == expected


@pytest.mark.parametrize("database", ["postgresql", "mysql"], indirect=True)
async def test_others_commit_while_a_bulk_writes_transaction_is_open(database, monkeypatch):
    save, saved, go = sql_batch.save, threading.Event(), threading.Event()

    def save_and_linger(connection, ledgers, process):
        notified = save(connection, ledgers, process)
        if any(ledger.key.conversation == "big" for ledger in ledgers):
            saved.set()
            while not go.wait(0.5):  # A server ends a transaction that is idle.
                connection.exec_driver_sql("SELECT 1")
        return notified

    monkeypatch.setattr(sql_batch, "save", save_and_linger)
    async with runtime(database) as rt:
        big = rt.scope("t", "u").session("big")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(big.append, BULK)
            try:
                assert await anyio.to_thread.run_sync(saved.wait, 60)
                for tenant in ("t", "other"):
                    await rt.scope(tenant, "u").session("small").send("q")
                assert await big.history() == []
            finally:
                go.set()
        assert len(await big.history()) == len(BULK)


async def test_a_bulk_write_whose_staged_rows_redis_lost_stores_nothing(server_of, monkeypatch):
    run, parts = RedisStorage._run, []

    async def lose_the_first_part(storage, name, *arguments):
        if name == "stage":
            parts.append(arguments)
            if len(parts) == 1:
                return None
        return await run(storage, name, *arguments)

    monkeypatch.setattr(RedisStorage, "_run", lose_the_first_part)
    async with runtime(server_of("redis").new_database()) as rt:
        chat = rt.scope("t", "u").session("c")
        await chat.send("q")
        with pytest.raises(StorageError, match="staged rows"):
            await chat.append(BULK)
        assert texts(await chat.history()) == ["q", "a"]
        assert not await rt._services.storage._connection.client.keys("runtime:staged:*")
