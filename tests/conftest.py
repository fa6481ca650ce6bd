import gc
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
            behind = [get("postgresql")] if kind == "pgbouncer" else []
            try:
                return stack.enter_context(databases.running(kind, *behind))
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


def pytest_addoption(parser):
    parser.addoption(
        "--light",
        action="store_true",
        help="leave out tests that are marked slow, that need a database server, a browser or a "
        "real model, or that repeat an asyncio test on another event loop",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="of the --light tests, run the first case of each, and leave out the folders whose "
        "tests start other programs or load other frameworks",
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    # A full run spends much of its time waiting, so it gets one worker more than there are cores.
    # The cap is there because each worker starts its own database servers.
    spare = 0 if config.getoption("quick") or config.getoption("light") else 1
    return min((os.cpu_count() or 1) + spare, 8)


def pytest_collection_finish():
    # Spare every later garbage collection a walk over all that the test modules imported.
    gc.collect()
    gc.freeze()


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _loop(item):
    """The event loop that the test's parameters name, or None."""
    backend = _parameters(item).get("anyio_backend")
    name, options = backend if isinstance(backend, tuple) else (backend, {})
    return "uvloop" if options.get("use_uvloop") else name


def _function(item):
    return item.nodeid.partition("[")[0]


def _light_tests(items):
    on_asyncio = {_function(item) for item in items if _loop(item) == "asyncio"}

    def is_left_out(item):
        return (
            item.get_closest_marker("slow")
            or ("server_of" in item.fixturenames and _parameters(item).get("database") != "sqlite")
            or "browser" in item.fixturenames
            or item.path.name.startswith("test_real_")
            or (_loop(item) in ("uvloop", "trio") and _function(item) in on_asyncio)
        )

    return [item for item in items if not is_left_out(item)]


def _quick_tests(items):
    heavy = {"adapters", "bench", "cli", "frontends", "mcp", "simulation", "tests", "workers"}
    first_cases = {}
    for item in _light_tests(items):
        if item.path.parent.name not in heavy:
            first_cases.setdefault(_function(item), item)
    return list(first_cases.values())


def pytest_collection_modifyitems(config, items):
    def is_fast_on_trio(item):
        return _parameters(item).get("transport") is FastConnections and _loop(item) == "trio"

    items[:] = [item for item in items if not is_fast_on_trio(item)]
    if config.getoption("quick") or config.getoption("light"):
        kept = (_quick_tests if config.getoption("quick") else _light_tests)(items)
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    # These wait for minutes and use little CPU, so the rest of a parallel run can overlap them.
    items.sort(key=lambda item: item.path.parent.name != "processes")
