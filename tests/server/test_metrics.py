from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from fastapi import FastAPI, Request
from prometheus_client.parser import text_string_to_metric_families

from runtime import Agent, InvalidInputError, Limits, ModelError
from runtime.server import ChatApi, Identity, Metrics, operator_router
from runtime.server.settings import Settings
from runtime.server.standalone import build_app
from runtime.testing import ScriptedModel

pytestmark = pytest.mark.anyio

STATISTICS = "/api/v1/operator/statistics"


async def identify(request: Request):
    return Identity(request.headers.get("tenant", "acme"), "secret-user")


async def is_operator(request: Request):
    return "operator" in request.headers


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


@asynccontextmanager
async def serving(model, limits=None, operator=is_operator, **options):
    metrics = Metrics(**options)
    chat = ChatApi(
        Agent(model), identity=identify, storage="memory://", limits=limits, observers=[metrics]
    )
    app = FastAPI()
    app.include_router(chat.router)
    app.include_router(operator_router(chat, metrics, operator=operator))
    async with chat.lifespan(), client_of(app) as client:
        yield client


async def ask(client, text="Hi", **headers):
    body = {"query": text, "session_id": "secret-conversation"}
    return await client.post("/api/v1/chat/stream", json=body, headers=headers)


async def start(client, conversation, **headers):
    path = f"/api/v1/sessions/{conversation}/turns"
    (await client.post(path, json={"text": "Hi"}, headers=headers)).raise_for_status()


async def read(client, path):
    return (await client.get(path, headers={"operator": "yes"})).raise_for_status()


async def scrape(client, name):
    """The samples of one metric, by their labels' values in the order of the labels' names."""
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families((await read(client, "/metrics")).text)
        for sample in family.samples
        if sample.name == f"session_runtime_{name}"
    }


async def test_outcomes_errors_and_tokens_are_counted_and_nothing_private_is_shown():
    model = ScriptedModel(["One two three", ModelError("secret-text", kind="quota")])
    async with serving(model) as client:
        for text in ("secret-text", "Again", " "):
            await ask(client, text)

        assert await scrape(client, "turns_total") == {
            ("gateway", status, "acme"): 1 for status in ("completed", "failed", "refused")
        }
        assert await scrape(client, "errors_total") == {("quota",): 1, ("InvalidInputError",): 1}
        assert await scrape(client, "refusals_total") == {("invalid_input", "acme"): 1}
        assert await scrape(client, "model_calls_total") == {
            (model.endpoint.model, "turn", status): 1 for status in ("completed", "failed")
        }
        assert (await scrape(client, "tokens_total"))["acme", "output"] == 3
        assert await scrape(client, "turn_seconds_count") == {("gateway",): 1}
        assert await scrape(client, "first_text_seconds_count") == {("gateway",): 1}
        for path in ("/metrics", STATISTICS):
            assert "secret" not in (await read(client, path)).text


async def test_a_repeated_request_spends_no_tokens_whether_its_turn_is_open_or_ended():
    go_on = anyio.Event()
    async with serving(ScriptedModel([[go_on, "Once"]])) as client:
        await start(client, "a", **{"Idempotency-Key": "r1"})
        await start(client, "a", **{"Idempotency-Key": "r1"})
        go_on.set()
        await client.get("/api/v1/sessions/a/turns/1/events")
        await start(client, "a", **{"Idempotency-Key": "r1"})
        await anyio.wait_all_tasks_blocked()

        assert await scrape(client, "turns_total") == {
            ("turns", "completed", "acme"): 1,
            ("turns", "repeated", "acme"): 2,
        }
        assert (await scrape(client, "tokens_total"))["acme", "output"] == 1


async def test_many_tenants_make_few_labels_and_lose_no_count():
    go_on = anyio.Event()
    model = ScriptedModel(lambda _: [go_on, "Done"])
    async with serving(model, Limits(max_concurrency=1), max_tenants=2) as client:
        for number in range(20):
            await start(client, "a", tenant=f"t{number}")
        await start(client, "b", tenant="t19")
        await anyio.wait_all_tasks_blocked()

        waiting = await scrape(client, "pool_waiting")
        live = (await read(client, STATISTICS)).json()
        go_on.set()
        assert (len(waiting), sum(waiting.values())) == (3, 20)
        assert (live["running"], live["waiting"], len(live["tenants"])) == (1, 20, 8)
        assert live["tenants"][0] == {"tenant": "t19", "running": 0, "waiting": 2}

        for number in range(20):
            await ask(client, tenant=f"t{number}")
        turns = await scrape(client, "turns_total")
        assert len({tenant for *_, tenant in turns}) == 3
        assert turns["gateway", "completed", "(other)"] == 18


async def test_latency_is_that_of_the_last_minute(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("runtime.server.metrics.current_time", lambda: now[0])

    def slow(prompt):
        now[0] += float(prompt.messages[-1].text)
        return "Done"

    async with serving(ScriptedModel(slow)) as client:
        for seconds in ("9", "1", "2"):
            await ask(client, seconds)
        assert (await read(client, STATISTICS)).json()["duration"] == {"p50": 2, "p95": 9}
        now[0] += 61
        assert (await read(client, STATISTICS)).json()["duration"] is None


@pytest.mark.parametrize("operator", [is_operator, lambda: None, identify])
async def test_only_a_dependency_that_returns_true_admits(operator):
    async with serving(ScriptedModel(), operator=operator) as client:
        for path in ("/metrics", STATISTICS):
            assert (await client.get(path)).status_code == 403


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("operator_key", ["boss", None])
async def test_serve_shows_metrics_to_the_operators_key_alone(anyio_backend, operator_key):
    app = build_app(Settings(storage="memory://", key="ann=acme:ann", operator_key=operator_key))
    expected = {"wrong": 401, "ann": 403, "boss": 200 if operator_key else 401}
    async with app.router.lifespan_context(app), client_of(app) as client:
        assert (await client.get("/", follow_redirects=True)).url.path == "/console/"
        for path in ("/metrics", STATISTICS):
            assert (await client.get(path)).status_code == 401
            for key, status in expected.items():
                response = await client.get(path, headers={"Authorization": f"Bearer {key}"})
                assert response.status_code == status


@pytest.mark.parametrize("max_tenants", [-1, "10", None, True])
def test_a_bad_cap_is_refused(max_tenants):
    with pytest.raises(InvalidInputError, match="max_tenants"):
        Metrics(max_tenants=max_tenants)
