"""What a release stored opens whole. The files in `v1/` are never written again."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import anyio
import coredis
import pytest

from runtime import Agent, RollingSummary, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session, texts

pytestmark = pytest.mark.anyio
V1 = Path(__file__).with_name("v1")


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def check(url):
    model = ScriptedModel("Recovered")
    agent = Agent(model, memory=RollingSummary(max_messages=10, keep_messages=8))
    async with open_runtime(agent, storage=url) as rt:
        chat = session(rt)
        history = await chat.history()
        assert texts(history[:12]) == [each["content"] for each in dialogue(6)]
        assert [(each.text, each.status) for each in history[12:]] == [
            *((text, "completed") for text in ("Where is 42?", "", "已发货 😀", "Shipped")),
            *((text, "cancelled") for text in ("Stop", "so")),
            *((text, "failed") for text in ("Fail", "half")),
        ]
        assert (history[12].metadata, history[13].reasoning) == ({"from": "app"}, "Hm")
        assert history[13].tool_calls[0].id == history[14].tool_call_id
        assert history[-1].error == "Down"
        assert [each.title for each in await rt.scope("acme", "u1").sessions()] == ["Orders"]
        assert await chat.summary() == "A summary"

        stored = await chat.send("Where is 42?", request_id="r1")
        assert (stored.text, stored.usage) == ("Shipped", await rt.usage("acme"))
        assert (await chat.send("Fail", request_id="r2")).turn == 9
    (prompt,) = model.prompts
    assert "> A summary" in prompt.messages[0].text
    assert texts(prompt)[-3:] == ["Stop", "so", "Fail"]


async def test_a_version_1_sqlite_file_opens_whole(sqlite, tmp_path):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as db:
        db.executescript((V1 / "sqlite.sql").read_text("utf-8"))
    await check(sqlite)


async def test_version_1_keys_in_redis_open_whole(server_of):
    url = server_of("redis").new_database()
    async with coredis.Redis.from_url(url) as client:
        for line in (V1 / "redis.jsonl").read_text("utf-8").splitlines():
            await client.eval("redis.call(unpack(ARGV))", args=json.loads(line))
    await check(url)


async def test_a_version_1_export_imports_whole(sqlite):
    command = ["import", V1 / "export.jsonl", "--storage", sqlite]
    await anyio.run_process([sys.executable, "-m", "runtime", *command])
    await check(sqlite)
