import json

import pytest
from fastapi import HTTPException
from fastapi.security import HTTPAuthorizationCredentials

from runtime import InvalidInputError
from runtime.server import Identity
from runtime.server.keys import OPERATOR, Keys
from runtime.server.settings import Settings, load_settings
from runtime.server.standalone import build_app
from tests.server.kit import COMPLETIONS, asking, bearer
from tests.server.test_metrics import client_of


def load(tmp_path, content, flags=None, **environment):
    (path := tmp_path / "serve.toml").write_bytes(content)
    return load_settings(flags or {}, {"SESSION_RUNTIME_CONFIG": str(path), **environment})


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    content = '\ufeffport = 1\r\nmodel = "file"\r\noperator-key = "op"\r\nkey = ["a=租户:u"]\r\n'
    environment = {"SESSION_RUNTIME_PORT": "2", "SESSION_RUNTIME_MODEL": "env"}
    settings = load(tmp_path, content.encode(), {"port": "3", "host": None}, **environment)
    assert (settings.port, settings.model, settings.operator_key) == (3, "env", "op")
    assert (settings.host, settings.key) == ("127.0.0.1", ("a=租户:u",))
    assert load(tmp_path, b"", SESSION_RUNTIME_KEY="a=t:u, b=t:v").key == ("a=t:u", "b=t:v")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"prot = 1", "prot"),
        (b"[tenants.acme]\nwieght = 2", r"tenants\.acme: .*wieght"),
        (b"[default_tenant]\nquota = {tokens = 5, per = 'week'}", "default_tenant: .*per"),
        (b"[tenants]\nweight = 2", r"tenants\.weight: Give a table"),
        (b"[tenants.'']", "tenant is empty"),
        (b"port = 70000", "port"),
        (b"port = ", "line 1|end of document"),
        ("port = 1".encode("utf-16"), "UTF-8"),
        (b'workers = 2\nstorage = "memory://"', "memory://"),
        (b'base_url = "http://127.0.0.1:1"', "--model"),
        (b"summaries = true", "--model"),
        (b'cors = ["localhost:3000"]', "http://localhost:3000"),
        (b'cors = ["https://shop.example/chat"]', "no path"),
        (b'app = "shop:agent"\nmodel = "m"', "leave out model"),
        (b'app = "shop:agent"\n[mcp.time]\ncommand = "time"', "leave out mcp"),
        (b'[key]\nSECRET = "t:u"', "KEY=TENANT:USER"),
        (b'SECRET = "t:u"', "Unknown setting"),
        (b'SECRET.part = ["t:u"]', "Unknown setting"),
        (b'keys = ["SECRET=t:u"]', "Unknown setting: keys"),
        (b'[keys]\nSECRET = "t:u"', "Unknown setting: keys"),
        (b"[server]\nport = 1", "Unknown setting: server"),
    ],
)
def test_a_wrong_setting_is_named_and_no_key_is_quoted(tmp_path, content, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        load(tmp_path, content)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    "entries",
    [["SECRET"], ["SECRET=t"], ["=t:u"], [" =t:u"], ["SECRET é=t:u"], ["SECRET=t:u", "SECRET=t:v"]],
)
def test_a_malformed_key_is_refused_unquoted(entries):
    with pytest.raises(InvalidInputError, match=r"Key [12]") as raised:
        Keys(entries, None)
    assert "SECRET" not in str(raised.value)


@pytest.mark.anyio
async def test_only_the_operators_key_is_the_operator():
    def bearer(key):
        return HTTPAuthorizationCredentials(scheme="Bearer", credentials=key)

    keys = Keys(["YQ===t:u:1"], "op")
    assert await keys.identify(bearer("YQ==")) == Identity("t", "u:1")
    assert await keys.identify(bearer("op")) == OPERATOR
    await keys.require_operator(bearer("op"))
    for given, status in ((bearer("YQ=="), 403), (bearer("é"), 401), (None, 401)):
        with pytest.raises(HTTPException) as raised:
            await keys.require_operator(given)
        assert raised.value.status_code == status


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[mcp]\nurl = "http://127.0.0.1/SECRET"', r"mcp.url: .* such as \[mcp.time\]"),
        (b'[[mcp]]\ncommand = "a"', r"such as \[mcp.time\]"),
        (b'[mcp.a]\nheader = {A = "SECRET"}', "Unknown setting: mcp.a.header"),
        (b'[mcp.a]\ncommand = ["a", "SECRET"]', "the list args"),
        (b'[mcp.a]\nurl = "http://127.0.0.1"\ncommand = "a"', "mcp.a: Give either"),
        (b'[mcp.a]\nurl = "SECRET"', "mcp.a: .* http or https"),
        (b'[mcp."a b"]\ncommand = "a"', "mcp.a b: .* name must"),
    ],
)
def test_a_wrong_mcp_server_is_named_and_no_key_is_quoted(tmp_path, content, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        build_app(load(tmp_path, content))
    assert "SECRET" not in str(raised.value)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tenants_get_the_limits_of_the_file(tmp_path, anyio_backend):
    content = b"""
        storage = "memory://"
        key = ["ann=acme:ann", "eve=rival:eve"]
        default-tenant = { quota = { tokens = 0, per = "day" } }
        tenants.acme = { weight = 4, user_quota = { tokens = 1000, per = "month" } }
    """
    # Workers get their settings as JSON.
    handed_over = json.dumps(load(tmp_path, content).model_dump())
    app = build_app(Settings.model_validate_json(handed_over))
    async with app.router.lifespan_context(app), client_of(app) as http:
        ann, eve = [
            await http.post(COMPLETIONS, json=asking(), headers=bearer(key))
            for key in ("ann", "eve")
        ]
    assert (ann.status_code, eve.json()["error"]["code"]) == (200, "quota_exceeded")
