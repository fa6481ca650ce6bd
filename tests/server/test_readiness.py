import anyio
import httpx
import pytest

from runtime import StorageError
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.server.kit import make_app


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
        assert len(reads) == 1
        assert (await http.get("/health")).status_code == 200
        mended.set()
        await anyio.sleep(1.5)
        assert (await http.get("/ready")).status_code == 200
        assert len(reads) == 2
