import ast
import subprocess
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import anyio
import httpx
import pytest
from fastapi import Header

import runtime.server
from runtime import InvalidInputError, Limits, ModelError
from runtime.server import Identity
from runtime.testing import ScriptedModel
from tests.server.kit import (
    CHAT,
    COMPLETIONS,
    GATEWAY,
    asking,
    bearer,
    make_app,
    parse_events,
    serving,
)

pytestmark = pytest.mark.anyio


def recorder(heard):
    @contextmanager
    def observe(operation):
        mine = [operation.route]
        yield SimpleNamespace(first_text=lambda: mine.append("text"), end=mine.append)
        heard.append(mine)

    return observe


def in_process(app):
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url="http://test", headers=bearer("ann"))


async def test_observers_hear_of_every_operation_even_beside_one_that_fails():
    heard = []
    model = ScriptedModel(["a b", "a b", "a b", ModelError("No", kind="auth")])
    async with serving(model, observers=[lambda operation: 1 / 0, recorder(heard)]) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        await server.http.get(f"{CHAT}/turns/1/events")
        await server.http.post(GATEWAY, json={"query": "Hi"})
        await server.http.post(COMPLETIONS, json=asking())
        await server.http.post(GATEWAY, json={"query": "Hi"})
        assert (await server.http.post(f"{CHAT}/turns", json={"text": ""})).status_code == 400
    assert [(*each[:-1], each[-1].status) for each in heard] == [
        ("turns", "text", "completed"),
        ("gateway", "text", "completed"),
        ("openai", "text", "completed"),
        ("gateway", "failed"),
        ("turns", None),
    ]
    assert [each[-1].reply.usage.output_tokens for each in heard[:3]] == [2, 2, 2]
    assert [type(each[-1].error) for each in heard[3:]] == [ModelError, InvalidInputError]


async def test_only_one_of_several_requests_with_one_key_is_not_a_repeat():
    heard, go = [], anyio.Event()
    async with serving(ScriptedModel([[go, "Done"]]), observers=[recorder(heard)]) as server:
        server.http.headers["Idempotency-Key"] = "r1"
        for _ in range(2):
            await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        go.set()
        await server.http.get(f"{CHAT}/turns/1/events")
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
    assert sorted(each[-1].repeat for each in heard) == [False, True, True]


async def test_an_observer_of_a_detached_turn_has_the_requests_context():
    marker, seen = ContextVar("marker", default=None), []

    async def identify(x_user: Annotated[str, Header()]):
        marker.set(x_user)
        return Identity("acme", x_user)

    def observe(operation):
        seen.append(marker.get())
        return recorder([])(operation)

    async with serving(ScriptedModel(), identity=identify, observers=[observe]) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"}, headers={"X-User": "zoe"})
        assert (await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})).status_code == 400
    assert seen == ["zoe"]


async def test_a_turn_that_outlasts_the_grace_is_interrupted_and_everyone_hears():
    heard, streams = [], []
    model = ScriptedModel([["Half", anyio.Event()]])
    app, chat = make_app(model, observers=[recorder(heard)], limits=Limits(shutdown_grace=0.05))

    async def follow():
        streams.append(await http.get(f"{CHAT}/turns/1/events"))

    async with in_process(app) as http:
        async with anyio.create_task_group() as tasks, chat.lifespan():
            await http.post(f"{CHAT}/turns", json={"text": "Hi"})
            tasks.start_soon(follow)
            await anyio.wait_all_tasks_blocked()
        for path in ("/ready", "/api/v1/sessions"):
            assert (await http.get(path)).status_code == 503
    assert parse_events(streams[0].text)[-1].data["status"] == heard[0][-1].status == "interrupted"


async def test_an_error_in_the_lifespan_comes_out_as_itself():
    with pytest.raises(InvalidInputError, match="storage"):
        async with make_app(ScriptedModel(), storage="nowhere")[1].lifespan():
            pass


@pytest.mark.parametrize(
    "option",
    [
        {"identity": None},
        {"reveal": "tools"},
        {"max_body_bytes": 0},
        {"retention": 1},
        {"observers": print},
        {"observers": [1]},
    ],
)
def test_a_wrong_option_is_refused_at_once(option):
    with pytest.raises(InvalidInputError, match=next(iter(option))):
        make_app(ScriptedModel(), **option)


def test_the_server_uses_only_the_public_api():
    for path in Path(runtime.server.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names = []
            if isinstance(node, ast.Import):
                names = [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{each.name}" for each in node.names]
            for root, *rest in (name.split(".") for name in names):
                if root == "runtime" and rest and rest[0] != "server":
                    home = sys.modules[".".join([root, *rest[:-1]])]
                    assert home in (runtime, runtime.testing), path
                    assert rest[-1] in home.__all__, path


@pytest.mark.parametrize(
    "code", ["import runtime.server", "from runtime.cli import main; sys.exit(main(['serve']))"]
)
@pytest.mark.slow
def test_a_missing_extra_is_named(code, tmp_path):
    code = f"import sys; sys.modules['fastapi'] = None; {code}"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert (run.returncode, "pip install '.[server]'" in run.stderr) == (1, True)
