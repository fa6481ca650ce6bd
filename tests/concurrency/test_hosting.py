"""A service closes in order, however and wherever the `async with` is left."""

import asyncio
import re
import signal
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

from runtime import ClosedError
from runtime.concurrency.hosting import hosted

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Service:
    """Its background task fails when `fail` is set. Closing waits for `finish`, within a grace."""

    def __init__(self):
        self.fail, self.finish, self.closing, self.ended = (anyio.Event() for _ in range(4))
        self.steps = []

    async def __call__(self, host):
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._background)
                await host.serve(self)
                self.closing.set()
                with host.grace(3600):
                    await self.finish.wait()
                    self.steps.append("finished")
                await anyio.lowlevel.checkpoint()
                self.steps.append("flushed")
                tasks.cancel_scope.cancel()
        finally:
            self.ended.set()

    async def _background(self):
        await self.fail.wait()
        raise KeyError("background")


async def entered_in_a_task_that_ended(service):
    stack = AsyncExitStack()
    await asyncio.create_task(stack.enter_async_context(hosted(service)))
    return stack


async def test_a_failure_of_the_service_cancels_the_body_and_comes_out_as_itself():
    async def body():
        async with hosted(Service()) as service:
            service.fail.set()
            await anyio.sleep_forever()

    with pytest.raises(KeyError, match="background"):
        await body()


async def test_a_cancelled_host_skips_the_grace_and_still_flushes():
    with anyio.CancelScope() as scope:
        async with hosted(Service()) as service:
            scope.cancel()
    assert (scope.cancelled_caught, service.steps) == (True, ["flushed"])


@on_asyncio
async def test_another_task_can_leave_and_the_grace_is_given(anyio_backend):
    stack = await entered_in_a_task_that_ended(service := Service())
    leaving = asyncio.create_task(stack.aclose())
    await service.closing.wait()
    service.finish.set()
    await leaving
    assert service.steps == ["finished", "flushed"]


@on_asyncio
async def test_another_task_that_is_cancelled_as_it_leaves_waits_for_the_flush(anyio_backend):
    stack = await entered_in_a_task_that_ended(service := Service())
    with anyio.CancelScope() as scope:
        scope.cancel()
        await stack.aclose()
    assert (scope.cancelled_caught, service.steps) == (True, ["flushed"])


@on_asyncio
async def test_a_failure_is_raised_in_the_other_task_that_leaves(anyio_backend):
    stack = await entered_in_a_task_that_ended(service := Service())
    service.fail.set()
    await service.ended.wait()
    with pytest.raises(KeyError, match="background"):
        await stack.aclose()


@on_asyncio
async def test_another_task_that_leaves_is_told_if_the_service_was_cancelled(anyio_backend):
    others = asyncio.all_tasks()
    stack = await entered_in_a_task_that_ended(service := Service())
    for task in asyncio.all_tasks() - others:
        task.cancel()
    await service.ended.wait()
    with pytest.raises(ClosedError, match="ended early"):
        await stack.aclose()


@on_asyncio
async def test_leaving_while_the_task_that_entered_runs_closes_and_names_the_fix(anyio_backend):
    async def enter_here_and_leave_elsewhere():
        stack = AsyncExitStack()
        await stack.enter_async_context(hosted(service))
        await asyncio.create_task(stack.aclose())

    service = Service()
    service.finish.set()
    with pytest.raises(RuntimeError, match="Enter and leave it in the same task"):
        await asyncio.create_task(enter_here_and_leave_elsewhere())
    assert service.steps == ["finished", "flushed"]


INTERRUPTED = """
import signal, sys, anyio
from runtime.concurrency.hosting import hosted

async def service(host):
    await host.serve(None)
    with host.grace(3600):
        await anyio.sleep_forever()
    await anyio.lowlevel.checkpoint()
    print("flushed")

async def main():
    async with hosted(service):
        signal.raise_signal(signal.SIGINT)
        await anyio.sleep_forever()

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
anyio.run(main, backend=sys.argv[1])
"""


def test_ctrl_c_skips_the_grace_and_still_flushes(anyio_backend_name):
    command = [sys.executable, "-c", INTERRUPTED, anyio_backend_name]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.stdout, run.returncode) == ("flushed\n", -signal.SIGINT), run.stderr


FIXTURES = """
from runtime import Limits, OpenAIChat
from runtime.testing import ScriptedServer, Stall

def chat(rt):
    return rt.scope("acme", "ann").session("main")

@pytest_asyncio.fixture
async def server():
    async with ScriptedServer(["Over the wire.", ["Half", Stall()]]) as server:
        yield server

@pytest_asyncio.fixture
async def wired(server):
    agent, limits = Agent(OpenAIChat("any", base_url=server.base_url)), Limits(shutdown_grace=0)
    async with open_runtime(agent, storage="sqlite:///chats.db", limits=limits) as runtime:
        yield runtime

@pytest.mark.asyncio
async def test_a_turn_is_left_open(wired):
    assert (await chat(wired).send("One")).text == "Over the wire."
    await anext((await chat(wired).start("Two")).text())

@pytest.mark.asyncio
async def test_the_teardown_ended_it(wired):
    *_, question, shown = await chat(wired).history()
    assert (question.text, shown.text, shown.status) == ("Two", "Half", "interrupted")

@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared():
    async with open_runtime(Agent(ScriptedModel()), storage="sqlite:///shared.db") as runtime:
        yield runtime

@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("number", [1, 2])
async def test_a_runtime_is_shared(shared, number):
    assert (await chat(shared).send("Hi")).turn == number
"""


@pytest.mark.slow
def test_the_manuals_fixture_and_others_work_under_pytest_asyncio(tmp_path):
    page = (Path(__file__).parents[2] / "docs/testing.md").read_text("utf-8")
    [example] = [
        block
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        if "pytest_asyncio" in block
    ]
    (tmp_path / "test_app.py").write_text(example + FIXTURES)
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nfilterwarnings = error\nasyncio_default_fixture_loop_scope = function\n"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload"]
    command += ["-p", "pytest_asyncio.plugin"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    assert " 5 passed in " in run.stdout
