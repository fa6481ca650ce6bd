"""Four processes share one set of charges, and one quota."""

import sys
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

from runtime import Agent, Role, Usage, open_runtime
from runtime.metering.quotas import MAX_UNSETTLED_SHARE
from runtime.testing import HttpError, ScriptedModel, ScriptedServer
from tests.kit import call
from tests.processes.billing_worker import IN_FLIGHT, QUOTA, TURNS

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


class Provider:
    """Keeps its own count of words, which is what a `ScriptedServer` reports as tokens."""

    def __init__(self):
        self.calls, self.usage = Counter(), defaultdict(Usage)
        self.refused = []

    def answer(self, prompt):
        last = prompt.messages[-1]
        tenant = "flood" if "flood" in last.text else "calm"
        row = tenant, "turn" if prompt.tools else "summary"
        self.calls[row] += 1
        if tenant == "calm" and self.calls[row] % 5 == 2 and last not in self.refused:
            self.refused.append(last)
            return HttpError(503, headers={"retry-after-ms": "1"})
        asked = sum(len(message.text.split()) for message in prompt.messages)
        self.usage[row] += Usage(asked, 10)
        wants_tool = row == ("calm", "turn") and last.role is Role.USER
        return ["word " * 10, *([call("find")] if wants_tool else [])]


async def test_charges_equal_the_providers_count_and_a_flood_stops_at_its_quota(database):
    provider = Provider()
    async with ScriptedServer(provider.answer) as server, AsyncExitStack() as stack:
        workers = []
        for loop in ["asyncio", "trio"] * 2:
            module = "tests.processes.billing_worker"
            command = [sys.executable, "-m", module, database, server.base_url, loop]
            worker = await anyio.open_process(command, stderr=None, cwd=Path(__file__).parents[2])
            workers.append(await stack.enter_async_context(worker))
        for worker in workers:
            await worker.stdout.receive()
        for worker in workers:
            await worker.stdin.send(b"\n")
        assert [await worker.wait() for worker in workers] == [0] * 4

    async with open_runtime(Agent(ScriptedModel()), storage=database) as rt:
        rows = {(row.tenant, row.purpose): row for row in await rt.charges(by=["purpose"])}
    assert {name: row.calls for name, row in rows.items()} == provider.calls
    assert {name: row.usage for name, row in rows.items()} == provider.usage
    assert rows["calm", "turn"].calls > 4 * 2 * TURNS * 2
    assert rows["calm", "summary"].calls >= 4 * 2

    flooded = rows["flood", "turn"].usage
    overshoot = flooded.input_tokens + flooded.output_tokens - QUOTA
    print(f"The flood overshot by {overshoot} tokens.")
    assert 0 <= overshoot < 4 * (QUOTA * MAX_UNSETTLED_SHARE + IN_FLIGHT * 100)
