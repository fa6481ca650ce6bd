"""What is particular to database servers."""

import sys

import anyio
import psycopg
import pytest

from runtime import Agent, InvalidInputError, StorageError, open_runtime
from runtime.storage.sql import postgresql
from runtime.testing import ScriptedModel
from tests import databases
from tests.kit import session, texts

pytestmark = pytest.mark.anyio


def runtime(url, script="a"):
    return open_runtime(Agent(ScriptedModel(script)), storage=url)


async def send(url):
    async with runtime(url) as rt:
        await session(rt).send("q")
        return texts(await session(rt).history())


async def test_many_runtimes_can_start_at_once_on_an_empty_database(database):
    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(send, database)
    assert len(await send(database)) == 10


@pytest.mark.parametrize("kind", databases.KINDS)
async def test_a_newer_schema_is_refused(kind, server_of):
    server = server_of(kind)
    await send(url := server.new_database())
    name = url.rpartition("/")[2]
    if kind == "redis":
        server.execute(f"SELECT {name}\r\nSET runtime:schema 99")
    else:
        server.execute("INSERT INTO runtime_schema VALUES (99)", name)
    with pytest.raises(StorageError, match="newer version"):
        await send(url)


async def test_a_first_migration_that_died_half_way_is_finished_on_mysql(server_of):
    await send(url := server_of("mysql").new_database())
    for statement in (
        "DELETE FROM runtime_schema",
        "DROP TABLE runtime_leases",
        "DROP INDEX runtime_turns_open ON runtime_turns",
    ):
        server_of("mysql").execute(statement, url.rpartition("/")[2])
    assert len(await send(url)) == 4


@pytest.mark.parametrize("kind", databases.KINDS)
@pytest.mark.parametrize("password", ["hunter2", "hun/ter2", "hun?ter2", "hun%2Fter2"])
async def test_a_refused_login_never_shows_the_password(kind, password, server_of):
    url = server_of(kind).new_database().rpartition("@")[2].removeprefix("redis://")
    with pytest.raises((StorageError, InvalidInputError)) as refusal:
        await send(f"{kind}://nobody:{password}@{url}")
    assert not any(part in f"{refusal.value} {refusal.value.__cause__}" for part in ("hun", "ter2"))


@pytest.mark.parametrize(
    ("kind", "driver", "ours"),
    [
        ("postgresql", "psycopg", "sql.postgresql"),
        ("mysql", "pymysql", "sql.mysql"),
        ("redis", "coredis.exceptions", "redis.backend"),
    ],
)
async def test_a_missing_extra_is_named(kind, driver, ours, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)
    monkeypatch.delitem(sys.modules, f"runtime.storage.{ours}", raising=False)
    with pytest.raises(StorageError, match=rf"\.\[{kind}\]"):
        await send(f"{kind}://127.0.0.1:1/0")


@pytest.fixture(scope="module", params=databases.KINDS)
def server(request, server_of):
    """A server of its own. After a crash, the shared one would sync all other tests' databases."""
    server_of(request.param)  # It skips the test if there is no such program.
    with databases.running(request.param) as own:
        yield own


async def test_a_restart_of_the_server_loses_nothing_and_needs_no_new_runtime(server):
    async with runtime(server.new_database()) as rt:
        await session(rt).send("q1")
        await anyio.to_thread.run_sync(server.stop)
        try:
            with pytest.raises(StorageError):
                await session(rt).send("refused")
        finally:
            await anyio.to_thread.run_sync(server.start)
        await session(rt).send("q2")
        assert texts(await session(rt).history()) == ["q1", "a", "q2", "a"]


@pytest.mark.parametrize("statement", ["FOR UPDATE", "JOIN runtime_messages"])
async def test_a_connection_left_mid_statement_is_replaced(statement, server_of, monkeypatch):
    """psycopg leaves one so if it polls in the instant of a reset: 1 time in 200 at a crash."""
    doomed, execute = [statement], psycopg.Cursor.execute

    def give_up(cursor, query, *args, **options):
        if doomed and doomed[0] in query:
            doomed.clear()
            cursor.connection.pgconn.send_query(b"SELECT 1")
            raise psycopg.OperationalError("connection socket closed")
        return execute(cursor, query, *args, **options)

    monkeypatch.setattr(psycopg.Cursor, "execute", give_up)
    assert await send(server_of("postgresql").new_database()) == ["q", "a"]
    assert not doomed


async def test_postgresql_wakes_a_waiting_turn_without_polling(server_of, monkeypatch):
    monkeypatch.setattr(postgresql, "_BACKSTOP", 3600)
    url, go = server_of("postgresql").new_database(), anyio.Event()
    async with runtime(url, [[go, "a"]]) as one, runtime(url) as two:
        await session(one).start("q1")
        waiting = await session(two).start("q2")
        await anyio.wait_all_tasks_blocked()
        go.set()
        await waiting.result()


async def test_redis_that_may_evict_our_keys_is_warned_of(server_of, caplog):
    server = server_of("redis")
    await send(server.new_database())
    assert not caplog.text
    server.execute("CONFIG SET maxmemory-policy allkeys-lru")
    try:
        await send(server.new_database())
    finally:
        server.execute("CONFIG SET maxmemory-policy noeviction")
    assert "may evict" in caplog.text
