"""Quotas as a client meets them, and charges as the operator reads them."""

from contextlib import asynccontextmanager
from typing import get_args

import httpx
import pytest
from fastapi import Request

from runtime import Agent, Limits, Quota, TenantLimit
from runtime.server import Metrics, operator_router
from runtime.server.api import Routes
from runtime.testing import ScriptedModel
from tests.kit import call
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, bearer, make_app, parse_events

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
OPERATOR = {"x-operator": "yes"}


def is_operator(request: Request):
    return "x-operator" in request.headers


@asynccontextmanager
async def serving(agent):
    limits = Limits(tenants={"acme": TenantLimit(quota=Quota(tokens=3, per="month"))})
    app, chat = make_app(agent, limits=limits, routes=get_args(Routes))
    app.include_router(operator_router(chat, Metrics(), operator=is_operator))
    options = {"transport": httpx.ASGITransport(app), "headers": bearer("ann")}
    async with chat.lifespan(), httpx.AsyncClient(base_url="http://test", **options) as http:
        yield http


async def test_past_its_quota_a_tenant_gets_a_429_of_its_own_on_every_route():
    async with serving(ScriptedModel("a b")) as http:
        assert (await http.post(GATEWAY, json={"query": "Hi", "session_id": "chat"})).is_success
        ui_message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        for path, body in (
            (COMPLETIONS, asking()),
            (COMPLETIONS, asking(stream=True)),
            (GATEWAY, {"query": "Hi", "session_id": "s"}),
            (f"{CHAT}/turns", {"text": "Hi"}),
            (f"{CHAT}/turns", {"text": "Hi", "replace": 1}),
            (f"{CHAT}/regenerate", {}),
            ("/api/v1/ai-sdk", {"id": "ui", "messages": [ui_message], "trigger": "submit-message"}),
        ):
            # Storage decides on a request with a key, which may repeat a turn that is paid for.
            for headers in ({}, {"Idempotency-Key": "k"}):
                refused = await http.post(path, json=body, headers=headers)
                assert refused.status_code == 429, (path, refused.text)
                assert refused.json()["error"]["code"] == "quota_exceeded"
                assert int(refused.headers["retry-after"]) >= 1
                assert refused.headers["x-should-retry"] == "false"
        assert (await http.post(COMPLETIONS, json=asking(), headers=bearer("eve"))).is_success


async def test_a_turn_that_runs_out_between_its_calls_ends_with_that_code():
    def find() -> str:
        """Find it."""
        return "found"

    async with serving(Agent(ScriptedModel([["a b", call("find")]]), tools=[find])) as http:
        await http.post(f"{CHAT}/turns", json={"text": "Hi"})
        events = parse_events((await http.get(f"{CHAT}/turns/1/events")).text)
    assert events[-1].data["error"]["code"] == "quota_exceeded"


async def test_only_the_operator_reads_charges_and_usage_against_quotas():
    async def read(name, **params):
        return await http.get(f"/api/v1/operator/{name}", params=params, headers=OPERATOR)

    async with serving(ScriptedModel("a b")) as http:
        for key in ("ann", "eve", "eve"):
            await http.post(COMPLETIONS, json=asking(), headers=bearer(key))
        for name in ("charges", "usage"):
            assert (await http.get(f"/api/v1/operator/{name}")).status_code == 403
        [row] = (await read("charges", tenant="acme", by=["user", "model"])).json()["charges"]
        assert (row["user"], row["model"], row["day"], row["calls"]) == ("ann", "scripted", None, 1)
        assert row["usage"] == {"input_tokens": 1, "output_tokens": 2, "cached_tokens": 0}
        assert (await read("charges", until="2000-01-01")).json() == {"charges": []}
        for bad in ({"by": "colour"}, {"user": "ann"}, {"since": "soon"}, {"tenant": "\0"}):
            assert (await read("charges", **bad)).status_code == 400

        rival = {"tenant": "rival", "today": 6, "this_month": 6, "quota": None}
        assert (await read("usage", limit=1)).json() == {"tenants": [rival], "next_offset": 1}
        [acme] = (await read("usage", offset=1)).json()["tenants"]
        assert (acme["quota"]["used"], acme["quota"]["quota"]) == (3, {"tokens": 3, "per": "month"})
        [idle] = (await read("usage", tenant="idle")).json()["tenants"]
        assert idle["this_month"] == 0
