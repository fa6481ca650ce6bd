import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from runtime import StorageError
from runtime.storage.session_writes import Append, Delete
from runtime.storage.sql import batch
from runtime.storage.urls import open_storage
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import NewMessage
from tests.kit import session, texts
from tests.storage.test_sqlite import runtime, send

pytestmark = pytest.mark.anyio

KEY = SessionKey("acme", "u1", "api", "chat")
SECRET = "zebra-4417"
STORE_SECRET = Append(KEY, [NewMessage(PromptMessage(Role.USER, SECRET), None, None)], 1)


def has_secret(folder):
    # From another process, since closing a file in this one would drop SQLite's locks on it.
    found = f"b'{SECRET}' in open(name, 'rb').read() for name in sys.argv[1:]"
    command = [sys.executable, "-S", "-c", f"import sys; print(any({found}))", *folder.iterdir()]
    return subprocess.check_output(command, text=True).strip() == "True"


@contextmanager
def backup(folder):
    with closing(sqlite3.connect(folder / "chats.db", isolation_level=None)) as db:
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM runtime_messages").fetchall()
        yield


@pytest.mark.parametrize("name", ["chats.db", "chats.db-wal", "chats.db-shm"])
async def test_nothing_is_acknowledged_or_read_once_a_file_is_deleted(sqlite, tmp_path, name):
    async with runtime(sqlite) as rt:
        await session(rt).send("q1")
        (tmp_path / name).unlink()
        for call in (session(rt).send("lost"), session(rt).history()):
            with pytest.raises(StorageError, match=f"{name} was deleted or moved"):
                await call
        assert not (tmp_path / name).exists()
    if name != "chats.db":
        assert await send(sqlite, "q2") == ["q1", "a", "q2", "a"]


async def test_a_commit_during_which_the_file_is_deleted_fails(sqlite, tmp_path, monkeypatch):
    save = batch.save

    def delete_and_save(*arguments):
        (tmp_path / "chats.db").unlink()
        return save(*arguments)

    monkeypatch.setattr(batch, "save", delete_and_save)
    async with open_storage(sqlite) as storage:
        with pytest.raises(StorageError, match="deleted or moved"):
            await storage.commit(1, [STORE_SECRET])


async def test_a_moved_file_has_all_that_was_acknowledged(sqlite, tmp_path):
    async with runtime(sqlite) as rt:
        await session(rt).send("q1")
        (tmp_path / "chats.db").rename(tmp_path / "moved.db")
    assert await send(f"sqlite:///{tmp_path}/moved.db", "q2") == ["q1", "a", "q2", "a"]


async def test_a_replacement_is_refused_and_is_not_harmed_by_the_old_log(sqlite, tmp_path):
    await send(f"sqlite:///{tmp_path}/restored.db", "restored")
    async with runtime(sqlite) as rt:
        await session(rt).send("q1")
        (tmp_path / "restored.db").replace(tmp_path / "chats.db")
        with pytest.raises(StorageError, match="was replaced"):
            await session(rt).send("lost")
    assert await send(sqlite, "q2") == ["restored", "a", "q2", "a"]


async def test_erased_text_is_gone_when_the_call_returns(sqlite, tmp_path):
    async with runtime(sqlite) as rt:
        await session(rt).send(SECRET)
        assert has_secret(tmp_path)
        await rt.erase_user("acme", "u1")
        assert not has_secret(tmp_path)


async def test_erasing_during_a_backup_fails_nobody(sqlite, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.storage.sql.sqlite.LOCK_TIMEOUT", 3600)  # Waiting would hang.
    async with runtime(sqlite) as rt:
        await session(rt).send(SECRET)
        with backup(tmp_path):
            assert await rt.erase_user("acme", "u1") == 1
            await session(rt, tenant="other").send("q")
        assert texts(await session(rt, tenant="other").history()) == ["q", "a"]


@pytest.mark.parametrize("delete", [Delete(KEY), Delete(KEY, 2)], ids=["delete", "retention"])
async def test_deleted_text_goes_at_the_first_beat_after_a_backup(sqlite, tmp_path, delete):
    async with open_storage(sqlite) as storage:
        await storage.commit(1, [STORE_SECRET])
        with backup(tmp_path):
            await storage.commit(1, [delete])
            for _ in range(2):
                await storage.beat(1)
            assert has_secret(tmp_path)
        await storage.beat(1)
        assert not has_secret(tmp_path)


async def test_a_process_that_closes_during_a_backup_leaves_the_scrub_to_another(sqlite, tmp_path):
    async with open_storage(sqlite) as staying:
        await staying.commit(1, [STORE_SECRET])
        with backup(tmp_path):
            async with open_storage(sqlite) as leaving:
                await leaving.commit(2, [Delete(KEY)])
        assert has_secret(tmp_path)
        await staying.beat(1)
        assert not has_secret(tmp_path)
        assert not (tmp_path / "chats.db-scrub").exists()
