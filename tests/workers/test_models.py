"""The models' cases give the same results in a worker. tests/models repeats whole turns in one."""

import pytest

from runtime import AnthropicMessages, Limits, OpenAIChat
from runtime.workers.calls import open_call_workers
from tests.models import test_cases
from tests.models.anthropic import test_reader as anthropic
from tests.models.peers import RawServer, response


class InWorker:
    def __init__(self, workers, model):
        self.workers, self.model, self.render = workers, model, model.render

    async def run(self, call, connections, sink):
        return await self.workers.run(self.model, call, sink)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("fast", [True, False])
async def test_every_case_gives_its_result_in_a_worker(anyio_backend, fast):
    # With no connections on the loop, a call that was kept there would fail.
    async with open_call_workers(1, None, Limits(), fast) as workers:
        for kind, cases in (OpenAIChat, test_cases.CASES), (AnthropicMessages, anthropic.CASES):
            for case in cases:
                answer = response(case["body"].encode(), case["status"], case.get("headers"))
                with RawServer(answer) as server:
                    model = InWorker(workers, kind("m", base_url=server.url))
                    result = await test_cases.outcome(None, model)
                assert case["expect"].items() <= result.items(), case["name"]
