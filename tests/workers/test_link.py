"""What a worker's host sends first, and how a worker batches pieces."""

from functools import partial

import anyio
import pytest

from runtime import Limits
from runtime.values.model import LlmCall
from runtime.workers.calls import open_call_workers
from tests.models.peers import Collector
from tests.workers.models import Obedient

pytestmark = pytest.mark.anyio


@pytest.fixture
async def run():
    async with open_call_workers(1, None, Limits(), True) as workers:
        yield partial(workers.run, Obedient())


async def test_long_requests_wait_for_a_short_one_that_came_after_them(run):
    ended = []

    async def ask(text):
        await run(LlmCall("s", text), Collector())
        ended.append(len(text))

    # Each long one is a single slice, so none is left for later by being cut.
    async with anyio.create_task_group() as tasks:
        for text in [*["x" * 60_000] * 100, "short"]:
            tasks.start_soon(ask, text)
    assert len(ended) == 101
    assert ended.index(len("short")) < 10


async def test_requests_that_overtake_or_are_cancelled_in_mid_send_spoil_no_other(run):
    async def echo(size):
        text = "echo " + str(size) * size
        assert (await run(LlmCall("s", text), Collector())).message.text == text

    async with anyio.create_task_group() as tasks, anyio.create_task_group() as doomed:
        doomed.start_soon(run, LlmCall("s", "x" * 2**24), Collector())
        for size in range(100_000, 0, -20_000):
            tasks.start_soon(echo, size)
            await anyio.lowlevel.checkpoint()
        doomed.cancel_scope.cancel()
    await echo(1)


async def test_a_burst_of_pieces_is_not_joined_into_one_ever_longer_text(run):
    sink = Collector()
    completion = await run(LlmCall("s", "burst"), sink)
    assert "".join(sink.pieces) == completion.message.text
    assert 1 < len(sink.pieces) < 100
