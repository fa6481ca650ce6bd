"""The commands on every kind of database."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from runtime import Agent, ModelError, RollingSummary, open_runtime
from runtime.cli import main
from runtime.testing import ScriptedModel
from tests.databases import KINDS
from tests.kit import dialogue, session

# Imports are most of a start, so the processes finish them and then set off together.
ON_A_SIGNAL = """
import sys, alembic.operations, coredis, psycopg, pymysql, runtime.cli.migrate
from runtime.cli import main
print(flush=True)
sys.stdin.read()
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def _scratch_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_of_processes_that_migrate_at_once_exactly_one_finds_the_database_empty(database):
    command = [sys.executable, "-c", ON_A_SIGNAL, "migrate", "--storage", database]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as first,
        subprocess.Popen(command, **pipes) as second,
        subprocess.Popen(command, **pipes) as third,
    ):
        processes = first, second, third
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        said = sorted(process.stdout.read() for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert said == [f"Schema version: found {found}, reached 2.\n" for found in (0, 2, 2)]
    assert main(["sessions", "--storage", database]) == 0


def test_memory_has_nothing_to_migrate():
    assert main(["migrate", "--storage", "memory://"]) == 2


def test_commands_that_read_leave_an_unrelated_database_as_it_is(database, capsys):
    with closing(sqlite3.connect("chats.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    before = Path("chats.db").read_bytes()
    summarize = ["summarize", "--model", "m", "--base-url", "http://127.0.0.1/unused"]
    for command in (["sessions"], ["history"], ["export"], summarize):
        assert main([*command, "--storage", database]) == 1
        assert "holds nothing of session-runtime" in " ".join(capsys.readouterr().err.split())
    assert Path("chats.db").read_bytes() == before
    assert main(["migrate", "--storage", database]) == 0
    assert "found 0" in capsys.readouterr().out


async def fill(url):
    model = ScriptedModel(["Yes.", ["Half", ModelError("Cut off.", kind="timeout")]])
    agent = Agent(model, memory=RollingSummary(model=ScriptedModel("The summary.")))
    async with open_runtime(agent, storage=url) as rt:
        for name in ("chat", "chat ", "chät", "对话😀"):
            await session(rt, name).append([{"role": "user", "content": f"{name} \0 😀"}])
        await session(rt, tenant="globex").append([{"role": "user", "content": "x" * 2**20}])
        chat = session(rt, "long")
        await chat.append(dialogue(30))
        await chat.rename("A title 😀")
        await chat.send("Well?", request_id="r1", metadata={"price": 0.1})
        with pytest.raises(ModelError):
            await chat.send("And?")
        await chat.summarize()


def test_an_export_is_the_same_bytes_after_a_chain_of_every_kind_of_storage(sqlite, server_of):
    anyio.run(fill, sqlite)
    assert main(["export", "--storage", sqlite, "-o", "moving"]) == 0
    original = Path("moving").read_bytes()
    assert original.count(b'"type":"session"') == 6
    assert b"The summary." in original
    for url in (*(server_of(kind).new_database() for kind in KINDS), "sqlite:///last.db"):
        assert main(["import", "moving", "--storage", url]) == 0
        assert main(["export", "--storage", url, "-o", "moving"]) == 0
        assert Path("moving").read_bytes() == original, url
