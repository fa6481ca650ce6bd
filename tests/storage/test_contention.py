"""A session that another process holds keeps only its own writes waiting."""

import random
import threading

import anyio
import pytest

from runtime import StorageError
from runtime.storage import group_commit
from runtime.storage.base import Lane
from runtime.storage.encoding import to_path
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.sql import batch as sql_batch
from runtime.storage.urls import open_storage
from tests.kit import dialogue, texts
from tests.storage.test_group_commit import BULK, Probe, committing, key, runtime

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Holding(MemoryStorage):
    """Like SQL, it stores nothing of a batch that has a session for which `is_held` is true."""

    def __init__(self, is_held):
        super().__init__()
        self.is_held = is_held

    async def try_commit(self, process, writes):
        if any(self.is_held(write.key) for write in writes):
            await anyio.lowlevel.checkpoint()
            return [None] * len(writes)
        return await self.commit(process, writes)


@on_asyncio
@pytest.mark.parametrize("database", ["postgresql", "pgbouncer", "mysql"])
@pytest.mark.parametrize("before", [[], dialogue(1)], ids=["new", "stored"])
async def test_a_write_behind_another_processs_bulk_write_holds_up_no_other_session(
    database, before, server_of, monkeypatch, anyio_backend
):
    save, saved, go = sql_batch.save, threading.Event(), threading.Event()

    def save_and_linger(connection, ledgers, process):
        notified = save(connection, ledgers, process)
        if any(len(ledger.new_rows) == len(bulk) for ledger in ledgers):
            connection.exec_driver_sql("SELECT 1")
            saved.set()
            while not go.wait(0.1):  # A server ends a transaction that is idle.
                connection.exec_driver_sql("SELECT 1")
        return notified

    monkeypatch.setattr(sql_batch, "save", save_and_linger)
    url, bulk, later = server_of(database).new_database(), BULK[:600], dialogue(3, first=2000)
    async with runtime(url) as one, runtime(url) as two:
        big = two.scope("t", "u").session("big")
        if before:
            await big.append(before)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(one.scope("t", "u").session("big").append, bulk)
            try:
                assert await anyio.to_thread.run_sync(saved.wait, 60)
                for at in (0, 2, 4):
                    tasks.start_soon(big.append, later[at : at + 2])
                    async with anyio.create_task_group() as others:
                        for tenant in ("t", "other"):
                            others.start_soon(two.scope(tenant, "u").session("small").send, "q")
            finally:
                go.set()
        assert texts(await big.history()) == [each["content"] for each in before + bulk + later]


@on_asyncio
@pytest.mark.parametrize("lane", [Lane.ORDINARY, Lane.DELETION])
async def test_a_session_with_too_many_writers_fails_alone_on_redis(
    server_of, monkeypatch, lane, anyio_backend
):
    class Rename(Probe):
        def apply(self, ledger):
            ledger.session = ledger.ensure_session(0)._replace(title="saved")

    monkeypatch.setattr(group_commit, "MAX_HELD_SECONDS", 0)
    url = server_of("redis").new_database()
    async with open_storage(url) as storage, committing(storage) as commits:
        await storage._connection.client.set(f"runtime:reserved:{to_path(key('t', 'hot'))}", 2)
        hot, calm = (commits.submit(Rename(key("t", name), lane=lane)) for name in ("hot", "calm"))
        await calm.wait()
        with pytest.raises(StorageError, match="'hot'"):
            await hot.wait()
        assert (await storage.session(calm.key)).title == "saved"
        assert await storage.session(hot.key) is None


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("seed", range(5))
async def test_writes_that_are_put_back_keep_their_order_through_closing(
    seed, monkeypatch, anyio_backend
):
    monkeypatch.setattr(group_commit, "_HELD_PAUSE", 0)
    chance, heard = random.Random(seed), []
    async with committing(Holding(lambda key: chance.random() < 0.05)) as commits:
        commits.subscribe(lambda write, outcome: heard.append(write))
        for number in range(400):
            owner = key(chance.choice("abc"), chance.randrange(5))
            lane = chance.choice([Lane.ORDINARY] * 8 + [Lane.BULK, Lane.DELETION])
            commits.submit(Probe(owner, number, chance.choice((2048, 2**19)), lane))
            if chance.random() < 0.3:
                await anyio.lowlevel.checkpoint()
    assert sorted(write.number for write in heard) == list(range(400))
    for owner in {write.key for write in heard}:
        numbers = [write.number for write in heard if write.key == owner]
        assert numbers == sorted(numbers)


async def test_many_held_sessions_do_not_keep_a_free_one_of_their_tenant_waiting(monkeypatch):
    monkeypatch.setattr(group_commit, "_HELD_PAUSE", 0)
    held = {key("t", number) for number in range(50)}
    async with committing(Holding(held.__contains__)) as commits:
        receipts = [commits.submit(Probe(each)) for each in held]
        await commits.submit(Probe(key("t", "free"))).wait()
        assert not any(each.is_settled for each in receipts)
        held.clear()
    assert [each.result() for each in receipts] == [1] * 50
