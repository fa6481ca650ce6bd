import sqlite3
from contextlib import closing

import anyio
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import NullPool, create_engine

from runtime import Agent, ModelError, OpenAIChat, StorageError, open_runtime
from runtime.storage.sql import schema
from runtime.storage.sql.sqlite import Sqlite
from runtime.testing import HttpError, ScriptedModel, ScriptedServer
from tests.kit import session, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(sqlite, tmp_path):
    return tmp_path / "chats.db"


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def runtime(url):
    return open_runtime(Agent(ScriptedModel("a")), storage=url)


async def send(url, text="q"):
    async with runtime(url) as rt:
        await session(rt).send(text)
        return texts(await session(rt).history())


# test_recency.py checks the one index that is on expressions.
@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection of expression-based index")
async def test_the_migrations_build_the_schema_in_wal_mode_and_commits_are_synced(sqlite):
    async with runtime(sqlite) as rt:
        with rt._services.storage._database.writer.connect() as connection:
            assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2
    with create_engine(sqlite, poolclass=NullPool).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


async def test_a_database_from_a_newer_version_is_refused_and_untouched(sqlite, path):
    await send(sqlite)
    with connect(path) as db:
        db.execute("INSERT INTO runtime_schema VALUES (99)")
    before = path.read_bytes()
    with pytest.raises(StorageError, match="newer version"):
        await send(sqlite)
    assert path.read_bytes() == before


async def test_a_file_that_is_no_database_is_refused_and_untouched(sqlite, path):
    path.write_text("My notes.\n" * 100)
    with pytest.raises(StorageError, match="not a database"):
        await send(sqlite)
    assert path.read_text() == "My notes.\n" * 100


async def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StorageError, match="folder exists"):
        await send(f"sqlite:///{tmp_path}/missing/chats.db")


async def test_a_locked_file_fails_the_write_and_the_runtime_carries_on(sqlite, path, monkeypatch):
    monkeypatch.setattr("runtime.storage.sql.sqlite.LOCK_TIMEOUT", 0.01)
    async with runtime(sqlite) as rt:
        await session(rt).send("q1")
        with connect(path) as other:
            other.execute("BEGIN IMMEDIATE")
            for blocked in (session(rt).send("lost"), send(sqlite)):
                with pytest.raises(StorageError, match="locked"):
                    await blocked
        await session(rt).send("q2")
        assert texts(await session(rt).history()) == ["q1", "a", "q2", "a"]


async def test_a_full_disk_fails_only_the_write_that_does_not_fit(sqlite, monkeypatch):
    await send(sqlite, "q1")
    unlimited = Sqlite._connect

    def small_disk(self):
        connection = unlimited(self)
        connection.execute("PRAGMA max_page_count = 40").close()
        return connection

    async def too_big(chat):
        with pytest.raises(StorageError, match="disk is full"):
            await chat.send("x" * 500_000)

    with monkeypatch.context() as patch:
        patch.setattr(Sqlite, "_connect", small_disk)
        async with runtime(sqlite) as rt, anyio.create_task_group() as tasks:
            tasks.start_soon(too_big, session(rt))
            for number in range(8):
                tasks.start_soon(session(rt, f"c{number}").send, "small")
    assert await send(sqlite, "q2") == ["q1", "a", "q2", "a"]


async def test_writes_that_wait_together_share_a_commit(sqlite):
    async with runtime(sqlite) as rt:
        async with anyio.create_task_group() as tasks:
            for number in range(200):
                tasks.start_soon(session(rt, f"c{number}").send, "q")
        statistics = rt.statistics().storage
    assert statistics.writes == 400
    assert statistics.commits < 100


async def test_no_key_and_no_deleted_text_is_left_in_the_file(sqlite, tmp_path):
    echo = HttpError(401, {"error": {"message": "Incorrect key sk-very-secret-key"}})
    async with ScriptedServer(["a", echo]) as server:
        model = OpenAIChat("m", base_url=server.base_url, api_key="sk-very-secret-key")
        async with open_runtime(Agent(model), storage=sqlite) as rt:
            await session(rt, "gone").send("private words")
            await session(rt, "gone").delete()
            with pytest.raises(ModelError):
                await session(rt).send("kept words")
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"kept words" in stored
    assert b"very-secret" not in stored
    assert b"private words" not in stored
