"""The operator's figures, when several workers serve."""

import time
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import Mock

import anyio
import httpx
import pytest
from fastapi import FastAPI

from runtime import Agent, InvalidInputError, Limits, OverloadedError, Tool
from runtime.server import ChatApi, Metrics, operator_router
from runtime.testing import ScriptedModel
from tests.kit import call
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, bearer, serve_command, serving
from tests.server.test_metrics import STATISTICS, ask, client_of, identify, read, scrape, start

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def worker(agent, folder=None, **options):
    metrics = Metrics(folder=folder)
    chat = ChatApi(agent, identity=identify, storage="memory://", observers=[metrics], **options)
    app = FastAPI()
    app.include_router(chat.router)
    app.include_router(operator_router(chat, metrics, operator=lambda: True))
    async with chat.lifespan(), client_of(app) as client:
        yield client


async def figures(client):
    return (await read(client, STATISTICS)).json()


async def test_each_worker_answers_for_all_with_refusals_capacity_and_slots(tmp_path):
    go = anyio.Event()
    agent = Agent(ScriptedModel(lambda _: [go, "Done"]))
    limits = Limits(max_concurrency=2, max_pending=3, tenant_share=1)
    async with (
        worker(agent, tmp_path, limits=limits) as one,
        worker(agent, tmp_path, limits=limits) as other,
    ):
        for name in "abc":
            await start(one, name)
        assert (await ask(one)).status_code == 429
        await start(other, "a")
        await start(other, "a", tenant="globex")
        await anyio.wait_all_tasks_blocked()
        await figures(one)
        now = await figures(other)
        waiting = await scrape(other, "pool_waiting")
        go.set()

    assert (now["workers"], now["running"], now["waiting"], now["open_turns"]) == (2, 4, 1, 5)
    assert now["capacity"] == {"running": 4, "open_turns": 6, "sessions": 20_000}
    assert now["refusals"] == {"overloaded": 1}
    assert [(each["tenant"], each["running"]) for each in now["slots"]] == [
        ("acme", 3),
        ("globex", 1),
    ]
    assert waiting["acme",] == 1


async def test_totals_outlive_a_worker_and_its_successor_takes_its_file(tmp_path):
    agent = Agent(ScriptedModel())
    async with worker(agent, tmp_path) as lasting:
        for _ in range(2):
            async with worker(agent, tmp_path) as brief:
                await ask(brief)
        await ask(lasting)
        now = await figures(lasting)
        assert await scrape(lasting, "turn_seconds_count") == {("gateway",): 3}
    assert (now["workers"], now["turns"], now["sessions"]) == (1, {"completed": 3}, 1)
    assert len(list(tmp_path.glob("*.json"))) == 2


async def test_a_silent_worker_counts_only_with_its_totals(tmp_path, monkeypatch):
    agent = Agent(ScriptedModel())
    async with worker(agent, tmp_path) as one, worker(agent, tmp_path) as other:
        await ask(other)
        await figures(other)
        (tmp_path / "worker-9.json").write_text("{damaged")
        monkeypatch.setattr("runtime.server.figures._MAX_AGE", -60)
        now = await figures(one)
    assert (now["workers"], now["turns"], now["sessions"]) == (1, {"completed": 1}, 0)


async def test_a_total_does_not_fall_while_a_workers_file_cannot_be_read(tmp_path, monkeypatch):
    agent = Agent(ScriptedModel())
    async with worker(agent, tmp_path) as one, worker(agent, tmp_path) as other:
        await ask(other)
        await figures(other)
        assert (await figures(one))["turns"] == {"completed": 1}
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", Mock(side_effect=OSError("Too many open files")))
            assert (await figures(one))["turns"] == {"completed": 1}


async def test_a_folder_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInputError, match="cannot use the folder"):
        async with worker(Agent(ScriptedModel()), tmp_path / "file"):
            pass


@pytest.mark.slow
def test_serve_adds_up_its_workers(tmp_path):
    arguments = "--workers", "2", "--key", "ann=acme:ann", "--operator-key", "boss"
    with serve_command(tmp_path, *arguments) as server:

        def wait_for(is_done):
            deadline = time.monotonic() + 120
            while not is_done(now := server.http.get(STATISTICS, headers=bearer("boss")).json()):
                assert time.monotonic() < deadline, now
                time.sleep(0.1)

        wait_for(lambda now: now["workers"] == 2)
        for _ in range(12):
            server.http.post(COMPLETIONS, json=asking(), headers={"Connection": "close"})
        wait_for(lambda now: now["turns"] == {"completed": 12})


async def test_the_waiting_turns_of_all_tenants_are_listed_in_pages():
    async def refund() -> str:
        """Refund an order."""

    agent = Agent(ScriptedModel(lambda _: call("refund")), tools=[Tool(refund, approval=True)])
    async with worker(agent) as client:
        for tenant in ("acme", "globex"):
            assert (await ask(client, tenant=tenant)).status_code == 409
        path = "/api/v1/operator/waiting"
        first = (await client.get(path, params={"limit": 1})).json()
        rest = (await client.get(path, params={"after": first["next_after"]})).json()
        assert (await client.get(path, params={"user": "ann"})).status_code == 400
    assert [each["tenant"] for each in first["turns"] + rest["turns"]] == ["acme", "globex"]


async def test_a_factorys_overload_is_overloaded_on_every_route(storage):
    def factory(key):
        raise OverloadedError("Your plan is at its limit.")

    async with serving(factory, storage=storage) as server:
        http: httpx.AsyncClient = server.http
        await http.post(f"{CHAT}/turns", json={"text": "Hi"})
        events = await http.get(f"{CHAT}/turns/1/events")
        answers = [
            await http.get(f"{CHAT}/turns/1"),
            await http.post(GATEWAY, json={"query": "Hi"}),
            await http.post(COMPLETIONS, json=asking()),
            await http.post(COMPLETIONS, json=asking(), headers={"X-Conversation-Id": "a"}),
            await http.get("/v1/models"),
        ]
    assert '"code":"overloaded"' in events.text
    assert [each.json()["error"]["code"] for each in answers] == ["overloaded"] * 5
    assert [each.status_code for each in answers] == [200, 429, 429, 429, 429]
