"""A commit that lands after it has reported failure."""

import anyio
import pytest

from runtime import Agent, StorageError, TurnCancelledError, open_runtime
from runtime.storage.session_writes import Delete
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, once, session

pytestmark = pytest.mark.trio


async def test_a_queued_turn_hears_of_a_late_commit_by_its_own_process(autojump_clock):
    storage, agent = FlakyStorage(), Agent(ScriptedModel([[anyio.Event()]]))
    async with (
        open_runtime(agent, storage=storage) as ahead,
        open_runtime(agent, storage=storage) as behind,
    ):
        await session(ahead).start("q1")
        chat = session(behind)
        queued = await chat.start("q2")
        storage.fail = once(Delete)
        with pytest.raises(StorageError):
            await chat.delete()
        await anyio.sleep(3)
        # A commit leaves no notice for its own process.
        await storage.commit(behind._services.process, [Delete(chat.key)])
        with anyio.fail_after(3), pytest.raises(TurnCancelledError, match="deleted"):
            await queued.result()
