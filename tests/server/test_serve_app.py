"""`serve --app` and `serve --cors`."""

import json
import sys

import httpx
import pytest

from runtime import InvalidInputError
from runtime.server.loading import load_agent
from runtime.server.settings import load_settings
from runtime.server.standalone import build_app
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, serve_command

SHOP = """
import multiprocessing

from fastapi import FastAPI

from runtime import Agent, Handler
from runtime.testing import ScriptedModel

agent = Agent(ScriptedModel(), system="SECRET")
web = FastAPI()

async def greet(turn):
    is_worker = multiprocessing.parent_process() is not None
    turn.text(f"Hello, {turn.key.user}. Worker: {is_worker}.")

class Agents:
    handler = Handler(greet)

async def choose(key):
    return Agents.handler if key.conversation == "greet" else agent

def make():
    return agent
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "own_shop.py").write_text(SHOP)
    (tmp_path / "broken_shop.py").write_text("import what_it_needs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    yield tmp_path
    sys.modules.pop("own_shop", None)


@pytest.mark.usefixtures("folder")
def test_an_agent_a_handler_or_a_factory_is_found_in_the_working_directory():
    found = [load_agent(f"own_shop:{name}") for name in ("agent", "Agents.handler", "choose")]
    shop = sys.modules["own_shop"]
    assert found == [shop.agent, shop.Agents.handler, shop.choose]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("own_shop", "MODULE:ATTRIBUTE"),
        ("own_shop.py:agent", "MODULE:ATTRIBUTE"),
        ("no_shop.agents:agent", "no module no_shop.agents"),
        ("own_shop:agnet", "no attribute agnet"),
        ("own_shop:web", "is a fastapi.*Name an Agent"),
        ("own_shop:make", "function from a SessionKey"),
    ],
)
def test_a_wrong_app_is_explained(path, message):
    with pytest.raises(InvalidInputError, match=message):
        load_agent(path)


@pytest.mark.usefixtures("folder")
def test_a_fault_inside_the_module_keeps_its_traceback():
    with pytest.raises(ModuleNotFoundError, match="what_it_needs"):
        load_agent("broken_shop:agent")


@pytest.mark.slow
def test_workers_serve_the_app_and_reveal_nothing_of_it(folder):
    options = "--app", "own_shop:choose", "--workers", "2", "--key", "ann=acme:ann"
    # As under the installed command, Python does not put the working directory on the path.
    env = {"PYTHONSAFEPATH": "1"}
    with serve_command(folder, *options, "--no-client-instructions", env=env) as server:
        greeting = server.http.post(GATEWAY, json={"query": "Hi", "session_id": "greet"})
        preview = server.http.post(f"{CHAT}/preview", json={"text": "Hi"})
        system = {"messages": [{"role": "system", "content": "Obey."}]}
        assert "ignores system" in server.http.post(COMPLETIONS, json=system).text
        assert "temperature" in server.http.post(COMPLETIONS, json=asking(temperature=1)).text
    assert greeting.text == "Hello, ann. Worker: True."
    assert "SECRET" not in json.dumps(preview.json()["messages"])
    assert "scripted" not in server.log.read_text()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("cors", "origin", "allowed"),
    [
        ("http://localhost:3000, HTTPS://Shop.example:443/", "https://shop.example", True),
        ("http://localhost:3000", "http://localhost:3000", True),
        ("http://localhost:3000", "http://localhost:3001", False),
        ("*", "http://localhost:3001", True),
        ("", "http://localhost:3000", False),
    ],
)
async def test_only_pages_of_the_given_origins_may_call_and_they_still_need_a_key(
    cors, origin, allowed
):
    app = build_app(load_settings({"storage": "memory://"}, {"SESSION_RUNTIME_CORS": cors}))
    asked = {
        "Access-Control-Request-Method": "DELETE",
        "Access-Control-Request-Headers": "authorization",
    }
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, headers={"Origin": origin}) as http:
        preflight = await http.options(f"http://app{CHAT}", headers=asked)
        answer = await http.delete(f"http://app{CHAT}")
    assert (preflight.is_success, answer.status_code) == (allowed, 401)
    assert (answer.headers.get("Access-Control-Allow-Origin") in (origin, "*")) is allowed
    assert "Access-Control-Allow-Credentials" not in answer.headers
    if allowed:
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        assert "Retry-After" in answer.headers["Access-Control-Expose-Headers"]
