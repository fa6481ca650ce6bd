"""On SQLite a death is known at once, and nothing else is taken for one."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import anyio
import pytest

from runtime import Agent, Limits, Resume, open_runtime
from runtime.storage.sql.backend import SqlStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from tests.kit import session, statuses

pytestmark = pytest.mark.anyio

# It accepts a turn, and holds it. It and its children end when their input closes.
HOLDER = """
import os, subprocess, sys, anyio
from runtime import Agent, open_runtime
from runtime.testing import ScriptedModel

async def main():
    agent = Agent(ScriptedModel([["half", anyio.Event()]]))
    async with open_runtime(agent, storage=sys.argv[1], resume="resume" in sys.argv) as rt:
        await anext((await rt.scope("acme", "u1").session("chat").start("q")).text())
        if "children" in sys.argv:
            subprocess.Popen([sys.executable, "-c", "import os; os.read(0, 1)"], close_fds=False)
            if os.fork():
                await anyio.sleep_forever()
        print(flush=True)
        os.read(0, 1)
        os._exit(0)

anyio.run(main)
"""


@contextmanager
def holder(url, *options):
    command = [sys.executable, "-c", HOLDER, url, *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            kill(process)


def kill(process):
    process.kill()
    process.wait()


def pause(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def runtime(url, **options):
    return open_runtime(Agent(ScriptedModel("a")), storage=url, **options)


def lock_files(folder):
    return sorted(folder.glob("*-live-*"))


real_processes = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@real_processes
async def test_a_runtime_opens_with_a_killed_process_released_though_its_children_live(
    sqlite, tmp_path, anyio_backend
):
    with holder(sqlite, "children") as victim:
        kill(victim)
        async with runtime(sqlite) as rt:
            assert await statuses(session(rt)) == ["interrupted"]
    assert lock_files(tmp_path) == []


@pytest.mark.slow
@real_processes
@pytest.mark.parametrize("resume", [False, True])
async def test_a_live_runtime_does_not_wait_out_the_silence_of_a_killed_process(
    sqlite, resume, anyio_backend
):
    with holder(sqlite, *["resume"] * resume) as victim:
        async with runtime(sqlite, resume=resume, limits=Limits(max_silence=3600)) as rt:
            kill(victim)
            with anyio.fail_after(30):
                await session(rt).send("next")
            first = "completed" if resume else "interrupted"
            assert await statuses(session(rt)) == [first, "completed"]


@real_processes
async def test_a_paused_process_is_not_dead(sqlite, anyio_backend):
    with holder(sqlite) as paused:
        pause(paused)
        async with runtime(sqlite) as rt:
            assert await statuses(session(rt)) == ["running"]


@pytest.mark.slow
@real_processes
async def test_on_resume_is_not_called_before_the_host_has_its_runtime(
    sqlite, monkeypatch, anyio_backend
):
    async def slowly(storage, process):
        await anyio.sleep(0.5)  # Time enough for a runtime that adopts too early to do so.
        await retire(storage, process)

    async def on_resume(key, turn):
        had_runtime.append(opened.is_set())
        called.set()

    with holder(sqlite, "resume") as victim:
        kill(victim)
    had_runtime, opened, called, retire = [], anyio.Event(), anyio.Event(), SqlStorage.retire
    monkeypatch.setattr(SqlStorage, "retire", slowly)
    async with runtime(sqlite, resume=Resume(on_resume=on_resume)):
        opened.set()
        await called.wait()
    assert had_runtime == [True]


async def die(url, process):
    async with open_storage(url) as storage:
        await storage.beat(process)


async def test_runtimes_in_one_process_and_through_a_link_tell_the_dead_from_the_living(
    sqlite, tmp_path
):
    (tmp_path / "elsewhere").mkdir()
    (link := tmp_path / "elsewhere" / "link.db").symlink_to(tmp_path / "chats.db")
    async with open_storage(sqlite) as one, open_storage(f"sqlite:///{link}") as two:
        await one.beat(1)
        await two.beat(2)
        await die(f"sqlite:///{link}", 3)
        await die(sqlite, 4)
        assert sorted(await one.dead_processes()) == sorted(await two.dead_processes()) == [3, 4]


async def test_a_backup_and_a_restored_lock_file_make_nobody_look_dead(tmp_path_factory):
    folder, backup = tmp_path_factory.mktemp("live"), tmp_path_factory.mktemp("backup")
    async with open_storage(f"sqlite:///{folder}/chats.db") as storage:
        await storage.beat(1)
        shutil.copytree(folder, backup, dirs_exist_ok=True)
        assert not await storage.dead_processes()
        async with open_storage(f"sqlite:///{backup}/chats.db") as copy:
            assert not await copy.dead_processes()
            await copy.retire(1)
        [original] = lock_files(folder)
        shutil.copy(original, backup / "saved")
        (backup / "saved").replace(original)
        assert not await storage.dead_processes()


async def test_a_deleted_lock_file_proves_nothing_and_is_made_again(sqlite, tmp_path):
    async with open_storage(sqlite) as peer:
        async with open_storage(sqlite) as storage:
            await storage.beat(1)
            lock_files(tmp_path)[0].unlink()
            assert not await peer.dead_processes()
            await storage.beat(1)
        assert await peer.dead_processes() == [1]


async def test_a_process_that_cannot_make_its_lock_file_is_judged_by_its_silence(tmp_path):
    # SQLite's own suffixes still fit in a file's name, and ours does not.
    url = f"sqlite:///{tmp_path}/{'x' * 240}"
    await die(url, 1)
    async with open_storage(url) as storage:
        beat = await storage.beat(2, 60)
        assert (beat.dead, beat.shortest_silence) == ([], 10)
        await storage.claims_of_silent(beat.at + 11)
        assert (await storage.beat(2, 60)).shortest_silence == 60


async def test_a_process_of_format_1_holds_no_lock_and_is_not_dead(sqlite, tmp_path):
    async with open_storage(sqlite) as storage:
        with closing(sqlite3.connect(tmp_path / "chats.db", isolation_level=None)) as db:
            db.execute("INSERT INTO runtime_processes (id, beat_at) VALUES (1, 0)")
        assert (await storage.beat(2, 60))[1:] == (1, 10, 60, [])


async def test_the_files_of_forgotten_processes_are_removed_and_no_others(sqlite, tmp_path):
    (tmp_path / "chats.db-live-00000000000000ff").touch()
    (notes := tmp_path / "chats.db-live-notes").touch()
    await die(sqlite, 1)
    assert len(lock_files(tmp_path)) == 2
    async with open_storage(sqlite) as storage:
        await storage.claims_of_silent((await storage.beat(2, 60)).at + 11)
        await storage.retire(2)
    assert lock_files(tmp_path) == [notes]
