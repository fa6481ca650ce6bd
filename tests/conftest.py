import os
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import settings

from runtime.transport.connections import HttpConnections
from runtime.transport.fast import FastConnections
from tests import databases

pytest.register_assert_rewrite("runtime.testing.conformance")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(
    params=[
        pytest.param(("asyncio", {}), id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"),
        pytest.param(("trio", {}), id="trio"),
    ]
)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    """Keep the developer's keys and proxies out of every test."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for provider in ("OPENAI", "ANTHROPIC"):
        monkeypatch.delenv(f"{provider}_API_KEY", raising=False)
        monkeypatch.delenv(f"{provider}_BASE_URL", raising=False)


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/chats.db"


@pytest.fixture(params=["memory", "sqlite"])
def storage(request):
    return "memory://" if request.param == "memory" else request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def server_of():
    """Gives the shared server of a kind, started on first use."""
    with ExitStack() as stack:

        @cache
        def get(kind):
            try:
                return stack.enter_context(databases.running(kind))
            except databases.MissingServerError as error:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

        yield get


@pytest.fixture(params=["sqlite", *databases.KINDS])
def database(request, server_of):
    """The URL of an empty database, of each kind that processes can share."""
    if request.param == "sqlite":
        return request.getfixturevalue("sqlite")
    return server_of(request.param).new_database()


@pytest.fixture(params=[HttpConnections, FastConnections], ids=["plain", "fast"])
def transport(request):
    return request.param


def pytest_collection_modifyitems(items):
    def is_fast_on_trio(item):
        params = getattr(item, "callspec", None) and item.callspec.params
        return params and params.get("transport") is FastConnections and "trio" in item.name

    items[:] = [item for item in items if not is_fast_on_trio(item)]
