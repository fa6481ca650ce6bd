import anyio
import httpx
import pytest

from runtime import StorageError
from runtime.sessions.heartbeat import Heartbeat
from runtime.storage.base import Scan
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.server.kit import make_app
from tests.storage.test_deadlines import SilencingProxy


@pytest.mark.trio
@pytest.mark.parametrize("fault", ["fails", "hangs"])
async def test_readiness_follows_the_storage_and_probes_share_a_read(fault, autojump_clock):
    storage, mended, reads = MemoryStorage(), anyio.Event(), []

    async def read(*args):
        reads.append(args)
        if fault == "fails" and not mended.is_set():
            raise StorageError("It is down.")
        with anyio.CancelScope(shield=True), anyio.move_on_after(60):  # As a thread does.
            await mended.wait()
        return []

    storage.recent_sessions = read
    app, chat = make_app(ScriptedModel(), storage=storage)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with chat.lifespan(), http:
        with anyio.fail_after(1.5):
            assert [(await http.get("/ready")).status_code for _ in range(3)] == [503] * 3
        assert (await http.head("/ready")).status_code == 503
        assert len(reads) == 1
        assert (await http.get("/health")).status_code == 200
        assert (await http.head("/health")).status_code == 200
        mended.set()
        await anyio.sleep(1.5)
        assert (await http.get("/ready")).status_code == 200
        assert len(reads) == 2


@pytest.mark.trio
@pytest.mark.parametrize("call", ["commit", "beat"])
async def test_a_storage_that_answers_reads_and_takes_no_writes_is_not_ready(call, autojump_clock):
    storage = MemoryStorage()
    app, chat = make_app(ScriptedModel(), storage=storage)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    async def refuse(*args):
        raise StorageError("The disk is full.")

    async with chat.lifespan(), http:
        setattr(storage, call, refuse)
        assert (await http.get("/ready")).status_code == 503
        delattr(storage, call)
        await anyio.sleep(1.5)
        assert (await http.get("/ready")).status_code == 200
        assert await storage.scan(Scan()) == []


@pytest.mark.anyio
async def test_health_fails_once_the_runtime_has_failed(monkeypatch):
    doom = anyio.Event()

    async def fail(*args):
        await doom.wait()
        raise ZeroDivisionError

    monkeypatch.setattr(Heartbeat, "run", fail)
    app, chat = make_app(ScriptedModel())
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as http:

        async def serve():
            async with chat.lifespan():
                assert (await http.get("/health")).status_code == 200
                doom.set()
                await anyio.sleep_forever()

        with pytest.raises(ZeroDivisionError):
            await serve()
        assert (await http.get("/health")).status_code == 503


@pytest.mark.trio
async def test_a_check_that_ends_after_its_time_limit_has_failed(autojump_clock):
    storage = MemoryStorage()
    app, chat = make_app(ScriptedModel(), storage=storage)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    beat = storage.beat

    async def beat_slowly(*args):
        with anyio.CancelScope(shield=True):  # As a thread does.
            await anyio.sleep(3)
            return await beat(*args)

    async with chat.lifespan(), http:
        storage.beat = beat_slowly
        for _ in range(10):
            with anyio.fail_after(1.1):
                assert (await http.get("/ready")).status_code == 503
            await anyio.sleep(0.45)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["postgresql", "mysql", "redis"])
async def test_ready_fails_without_waiting_for_a_silent_server(kind, server_of, caplog):
    with SilencingProxy(server_of(kind).new_database()) as proxy:
        app, chat = make_app(ScriptedModel(), storage=proxy.url)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        async with chat.lifespan(), http:
            proxy.silences_new_ones = True
            proxy.silence()
            assert (await http.get("/ready")).status_code == 503
            assert "Not ready" not in caplog.text  # The driver has not given up yet.
            assert (await http.get("/health")).status_code == 200
            proxy.silences_new_ones = False
            proxy.drop_connections()
