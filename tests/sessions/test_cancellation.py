import random

import anyio
import pytest

from runtime import Agent, Limits, OpenAIChat, open_runtime
from runtime.testing import ScriptedServer
from tests.kit import session, statuses

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_a_thousand_cancellations_leave_no_connection_slot_or_task(sqlite):
    rng = random.Random(0)

    async def cancel_somewhere(chat):
        for _ in range(50):
            if rng.random() < 0.3:
                async with chat.stream("q") as turn:
                    pieces = turn.text()
                    for _ in range(rng.randrange(4)):
                        await anext(pieces)
                continue
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(chat.send, "q")
                while chat.key not in rt._parts.registry.cache.busy:
                    await anyio.lowlevel.checkpoint()
                # The turn moves on during each read, so cancellations land in every phase.
                for _ in range(rng.randrange(6)):
                    await chat.history(limit=1)
                tasks.cancel_scope.cancel()

    async with ScriptedServer(lambda prompt: ["a", "b", "c", anyio.Event()]) as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url))
        async with open_runtime(agent, storage=sqlite, limits=Limits(max_concurrency=8)) as rt:
            await anyio.wait_all_tasks_blocked()
            before = len(anyio.get_running_tasks())
            chats = [session(rt, f"c{n}") for n in range(20)]
            async with anyio.create_task_group() as tasks:
                for chat in chats:
                    tasks.start_soon(cancel_somewhere, chat)
            await server.wait_for_no_connections()
            await anyio.wait_all_tasks_blocked()
            assert len(anyio.get_running_tasks()) == before
            statistics = rt.statistics()
            assert (statistics.pool.running, statistics.pool.waiting) == (0, 0)
            assert statistics.registry.open_turns == 0
            for chat in chats:
                assert await statuses(chat) == ["cancelled"] * 50
        assert len(server.prompts) > 100
