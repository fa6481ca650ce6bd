"""Sync tools' threads are bounded and shared, whether or not their functions return."""

import threading

import anyio
import pytest

from runtime import Agent, Limits, Tool, open_runtime
from runtime.sessions.rounds import NOT_STARTED
from runtime.testing import ScriptedModel, ToolCall

pytestmark = pytest.mark.anyio


class Backend:
    def __init__(self):
        self.recovered, self.entered, self.ran = threading.Event(), threading.Semaphore(0), []

    def hang(self, who: str):
        self.ran.append(who)
        self.entered.release()
        self.recovered.wait()
        return "late"

    def quick(self, who: str):
        self.ran.append(who)
        return "ran"

    def open(self):
        """A question names the tool to call, and the reply is that tool's result."""

        def script(prompt):
            last = prompt.messages[-1]
            if last.role == "tool":
                return last.text
            name, who = last.text.split()
            return ToolCall("c", name, f'{{"who": "{who}"}}')

        tools = [self.hang, self.quick, Tool(self.quick, name="impatient", timeout=0.01)]
        agent = Agent(ScriptedModel(script), tools=tools)
        return open_runtime(agent, storage="memory://", limits=Limits(max_concurrency=2))

    async def abandon_two_threads(self, scope):
        for name in "ab":
            turn = await scope.session(name).start("hang noisy")
            await anyio.to_thread.run_sync(self.entered.acquire)
            await turn.cancel()


@pytest.fixture
def backend():
    backend = Backend()
    yield backend
    backend.recovered.set()


async def test_abandoned_threads_count_against_their_tenant_alone(backend):
    async with backend.open() as rt:
        noisy = rt.scope("noisy", "u")
        await backend.abandon_two_threads(noisy)
        assert (await noisy.session("c").send("impatient third")).text == NOT_STARTED
        assert (await rt.scope("quiet", "u").session("c").send("quick quiet")).text == "ran"

        waiting = await noisy.session("d").start("quick later")
        backend.recovered.set()
        assert (await waiting.result()).text == "ran"
    assert backend.ran == ["noisy", "noisy", "quiet", "later"]


async def test_a_call_whose_thread_cannot_be_started_says_so_and_keeps_no_place(
    backend, monkeypatch
):
    async def refuse(*args, **options):
        raise RuntimeError("can't start new thread")

    async with backend.open() as rt:
        chat = rt.scope("acme", "u").session("c")
        with monkeypatch.context() as patch:
            patch.setattr(anyio.to_thread, "run_sync", refuse)
            for _ in range(3):
                assert (await chat.send("quick never")).text == NOT_STARTED
        assert (await chat.send("quick now")).text == "ran"
    assert backend.ran == ["now"]
