"""The index behind a page of `sessions()`, on every storage."""

import random

import pytest
from sqlalchemy import event

from runtime.storage.base import Scan
from runtime.storage.session_writes import Append, Delete
from runtime.storage.urls import open_storage
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import NewMessage
from tests.storage.test_migrations import beat_as_format_1, execute  # noqa: F401

pytestmark = pytest.mark.anyio

SCOPE = ("acme", "u1", "api")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def touch(name, at, scope=SCOPE):
    message = NewMessage(PromptMessage(Role.USER, "q"), None, None)
    return Append(SessionKey(*scope, name), [message], at)


async def names(storage, limit=10, offset=0):
    found = await storage.recent_sessions(SCOPE, limit, offset)
    return found and [each.key.conversation for each in found]


async def check_pages_against_a_scan(url):
    choose = random.Random(14)
    longest = "\U0001f600" * 128
    scopes = [SCOPE, ("acme", "u1", "api2"), ("é", '",1,[', "1"), (longest,) * 3]
    conversations = ["a", "a b", "ab", "é", "1", "[\\", longest]
    async with open_storage(url) as storage:
        await storage.beat(1)
        for step in range(30):
            writes = []
            for _ in range(6):
                at = 1_800_000_000_000_000 + choose.randint(0, step // 3)
                write = touch(choose.choice(conversations), at, choose.choice(scopes))
                writes.append(Delete(write.key) if choose.random() < 0.2 else write)
            await storage.commit(1, writes)
            for scope in scopes:
                expected = sorted(await storage.scan(Scan(scope)), key=lambda s: -s.updated_at)
                limit, offset = choose.randint(0, 8), choose.randint(0, 2)
                page = await storage.recent_sessions(scope, limit, offset)
                assert page == expected[offset:][:limit]


async def test_pages_are_in_order_of_activity_and_then_of_key(database):
    await check_pages_against_a_scan(database)


async def test_pages_are_in_that_order_in_memory_too():
    await check_pages_against_a_scan("memory://")


@pytest.mark.parametrize("database", ["sqlite", "postgresql", "mysql"], indirect=True)
async def test_sql_reads_a_page_from_the_index_and_sorts_nothing(database):
    async with open_storage(database) as storage:
        for start in range(0, 2000, 500):
            await storage.commit(1, [touch(f"s{n}", n) for n in range(start, start + 500)])
        engine, sent = storage._database.reader, []
        with engine.connect() as connection:
            if engine.name == "postgresql":
                connection.exec_driver_sql("ANALYZE runtime_sessions")
        event.listen(engine, "before_cursor_execute", lambda *args: sent.append(args[2:4]))
        assert await names(storage, 2) == ["s1999", "s1998"]
        statement, values = sent[-1]
        explain = "EXPLAIN QUERY PLAN" if engine.name == "sqlite" else "EXPLAIN"
        with engine.connect() as connection:
            plan = str(connection.exec_driver_sql(f"{explain} {statement}", values).all()).lower()
    assert "runtime_sessions_recent" in plan
    assert "sort" not in plan
    assert "temp b-tree" not in plan


@pytest.mark.parametrize("database", ["redis"], indirect=True)
async def test_redis_has_no_index_while_format_1_lives_and_then_builds_it(database, execute):  # noqa: F811
    async with open_storage(database) as storage:
        at = (await storage.beat(1)).at
        await storage.commit(1, [touch("first", 1)])
        assert await names(storage) == ["first"]

        beat_as_format_1(database, execute, at)
        await storage.beat(1)
        await storage.commit(1, [touch(f"s{n}", n + 2) for n in range(2100)])
        assert await names(storage) is None
        # The old process could not erase a name from it.
        assert not await storage._connection.client.exists(["runtime:recent"])

        await storage.retire(7)
        await storage.beat(1)
        assert await names(storage) is None
        # One of these has been indexed by now, and one has not.
        await storage.commit(1, [touch("first", 5000), touch("s999", 5001)])
        await storage.beat(1)
        assert await names(storage, 3) == ["s999", "first", "s2099"]


@pytest.mark.parametrize("database", ["redis"], indirect=True)
async def test_redis_does_not_answer_from_an_evicted_index_and_rebuilds_it(database, execute):  # noqa: F811
    async with open_storage(database) as storage:
        await storage.beat(1)
        await storage.commit(1, [touch("a", 1)])
        execute("DEL runtime:recent")
        await storage.commit(1, [touch("b", 2)])
        assert await names(storage) is None
        await storage.beat(1)
        assert await names(storage) == ["b", "a"]
