"""Upgrading to format 2, with processes of format 1 still about."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg
import pymysql
import pytest

from runtime import ConflictError, StorageError
from runtime.storage.base import Migration
from runtime.storage.sql import migrations
from runtime.storage.urls import open_storage
from tests.transfer.kit import jsonl, load

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def execute(database, server_of):
    """Run one statement, or one Redis command, on the test's database."""
    kind, name = database.partition(":")[0], database.rpartition("/")[2]

    def run(statement):
        if kind == "sqlite":
            with closing(sqlite3.connect(database.removeprefix("sqlite:///"))) as db, db:
                db.execute(statement)
        elif kind == "redis":
            server_of(kind).execute(f"SELECT {name}\r\n{statement}")
        else:
            server_of(kind).execute(statement, name)

    return run


def beat_as_format_1(database, execute, at):
    if database.startswith("redis"):
        execute(f"ZADD runtime:beats {at} 7")
    else:
        execute(f"INSERT INTO runtime_processes (id, beat_at) VALUES (7, {at})")


async def make_version_1(url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("runtime.storage.sql.migrations.FORMAT_VERSION", 1)
        patch.setattr("runtime.storage.redis.backend.FORMAT_VERSION", 1)
        assert await migrate(url) == Migration(0, 1)


async def migrate(url):
    async with open_storage(url) as storage:
        return storage.migration


async def test_version_1_is_upgraded_once(database, monkeypatch):
    await make_version_1(database, monkeypatch)
    assert [await migrate(database) for _ in range(2)] == [Migration(1, 2), Migration(2, 2)]


async def test_a_heartbeat_that_declares_nothing_is_of_version_1_and_lasts_ten_seconds(
    database, execute
):
    async with open_storage(database) as storage:
        at, oldest, *_ = await storage.beat(1, silence=60)
        assert oldest == 2
        beat_as_format_1(database, execute, at)
        for silent_for, oldest in ((9.9, 1), (10.1, 2)):
            await storage.claims_of_silent(at + silent_for)
            assert (await storage.beat(1, silence=60)).oldest_version == oldest


async def test_notes_are_not_imported_while_a_process_of_format_1_is_alive(database, execute):
    time = "2026-01-01T00:00:00Z"
    key = {"tenant": "t", "user": "u", "source": "s", "conversation": "c"}
    turn = {"type": "turn", "number": 1, "status": "completed"}
    turn["messages"] = [{"role": "user", "text": "q", "created_at": time}]
    turn["notes"] = [{"seq": 1, "kind": "started", "created_at": time}]
    data = jsonl(
        [
            {"type": "header", "format": "session-runtime", "version": 2},
            {"type": "session", **key, "created_at": time, "updated_at": time, "turns": 1},
            turn,
            {"type": "end", "sessions": 1},
        ]
    )
    async with open_storage(database) as storage:
        beat_as_format_1(database, execute, 1)
        with pytest.raises(ConflictError, match="older session-runtime"):
            await load(storage, data)
        await storage.retire(7)
        assert await load(storage, data) == ["new"]


async def test_an_upgrade_that_died_half_way_is_finished_on_mysql(server_of):
    server = server_of("mysql")
    await migrate(url := server.new_database())
    name = url.rpartition("/")[2]
    for statement in (
        "DELETE FROM runtime_schema WHERE version = 2",
        "DROP INDEX runtime_unclaimed_wake ON runtime_unclaimed",
        "ALTER TABLE runtime_turns DROP COLUMN wake_at",
    ):
        server.execute(statement, name)
    assert await migrate(url) == Migration(1, 2)
    server.execute("SELECT wake_at FROM runtime_turns", name)
    server.execute("SELECT * FROM runtime_unclaimed FORCE INDEX (runtime_unclaimed_wake)", name)


@contextmanager
def long_reader(kind, server, url):
    if kind == "postgresql":
        connection = psycopg.connect(url)
    else:
        name = url.rpartition("/")[2]
        connection = pymysql.connect(host="127.0.0.1", port=server.port, user="root", database=name)
    with closing(connection):
        connection.cursor().execute("SELECT * FROM runtime_turns")
        yield connection


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_an_upgrade_gives_way_to_a_long_transaction_and_tries_again(
    kind, server_of, monkeypatch
):
    server = server_of(kind)
    await make_version_1(url := server.new_database(), monkeypatch)
    with long_reader(kind, server, url) as reader:
        with monkeypatch.context() as patch:
            patch.setattr(migrations, "_BUSY_TIMEOUT", 0)
            with pytest.raises(StorageError, match="long transaction"):
                await migrate(url)

        def between_tries(seconds):
            # This would wait for ever if the upgrade still held, or queued for, the table.
            server.execute("DELETE FROM runtime_turns", url.rpartition("/")[2])
            reader.rollback()

        monkeypatch.setattr(migrations, "sleep", between_tries)
        assert await migrate(url) == Migration(1, 2)
