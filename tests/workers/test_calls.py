"""What a runtime with `call_workers` promises, with real worker processes."""

import os
import shutil
import signal
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from types import ModuleType

import anyio
import psutil
import pytest

from runtime import (
    Agent,
    InvalidInputError,
    Limits,
    ModelError,
    OpenAIChat,
    ReasoningEvent,
    RollingSummary,
    SessionRuntimeError,
    TextEvent,
    open_runtime,
)
from runtime.testing import ScriptedModel, ScriptedServer
from tests.kit import dialogue
from tests.models.peers import DONE, RawServer, chunk, delta, head, response
from tests.workers.models import Obedient

pytestmark = pytest.mark.anyio
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def opened(model=None, workers=1, **limits):
    agent = Agent(model or Obedient())
    return open_runtime(agent, storage="memory://", call_workers=workers, limits=Limits(**limits))


def chat(rt, name="main"):
    return rt.scope("acme", "ann").session(name)


def stall(peer):
    peer.sendall(head() + chunk(delta(content="Hel")))
    peer.recv(1)


async def test_turns_and_completions_run_in_a_worker_that_ends_with_the_runtime():
    async with opened() as rt:
        (pid,) = rt.statistics().workers.pids
        assert (await chat(rt).send("where")).text == str(pid)
        messages = [{"role": "user", "content": "where"}]
        assert (await rt.scope("acme", "ann").complete(messages)).text == str(pid)

        long = "echo " + "é😀a" * 100_000
        assert (await chat(rt, "long").send(long)).text == long

        async with chat(rt).stream("mix") as turn:
            events = [event async for event in turn.events()]
        pieces = [(type(e), e.text) for e in events if isinstance(e, TextEvent | ReasoningEvent)]
        assert pieces == [(TextEvent, "ab"), (ReasoningEvent, "CD"), (TextEvent, "ef")]

        workers = rt.statistics().workers
        assert (workers.sent, workers.calls, workers.kept_on_loop, workers.deaths) == (4, 0, 0, 0)
        assert workers.cpu_seconds > 0
    assert not psutil.pid_exists(pid)


async def test_cancelling_or_passing_the_reply_limit_closes_the_socket():
    def too_much(peer):
        # Each round fits the limit. Only the host knows that the turn's two rounds do not.
        peer.sendall(head() + chunk(delta(content="x" * 600)))
        peer.recv(1)

    def look() -> str:
        """Look."""
        return "seen"

    call = {"index": 0, "id": "c", "function": {"name": "look", "arguments": "{}"}}
    first = response(delta(content="x" * 600) + delta("tool_calls", tool_calls=[call]) + DONE)
    with RawServer(stall, first, too_much) as server:
        async with opened(server.model, max_reply_bytes=1000) as rt:
            async with chat(rt).stream("Hi") as turn:
                assert await anext(turn.text()) == "Hel"
            await server.all_closed()

            with pytest.raises(ModelError, match="longer than 1000 bytes"):
                await chat(rt).send("Hi", agent=Agent(server.model, tools=[look]))
            await server.all_closed()
            assert (rt.statistics().workers.sent, rt.statistics().workers.calls) == (3, 0)


@on_one_loop
async def test_a_models_bug_fails_its_own_call_and_no_other(anyio_backend, caplog):
    async with opened(max_reply_bytes=10_000) as rt, chat(rt, "other").stream("wait") as other:
        for question, words in (("bug", "a bug"), ("awkward", "1 and 2"), ("flood", "longer than")):
            with pytest.raises(Exception) as raised:  # noqa: PT011
                await chat(rt).send(question)
            assert words in f"{raised.value} {caplog.text}"
        assert "models.py" in caplog.text
        assert await anext(other.text()) == "waiting"
        assert (rt.statistics().workers.calls, rt.statistics().workers.deaths) == (1, 0)


@on_one_loop
async def test_a_model_that_cannot_be_sent_runs_on_the_loop(anyio_backend, monkeypatch, caplog):
    # This pickles here, but no other process can import it.
    module = ModuleType("made_up")
    module.Model = dataclass(frozen=True)(type("Model", (Obedient,), {"__module__": "made_up"}))
    monkeypatch.setitem(sys.modules, "made_up", module)
    scripted = ScriptedModel("Scripted.")
    with RawServer() as server:
        keyed = OpenAIChat("m", base_url=server.url, api_key=lambda: "fresh")
        async with opened() as rt:
            for _ in range(2):
                reply = await chat(rt).send("where", agent=Agent(module.Model()))
                assert reply.text == str(os.getpid())
            assert (await chat(rt).send("Hi", agent=Agent(scripted))).text == "Scripted."
            assert (await chat(rt).send("Hi", agent=Agent(keyed))).text == "Hello"
            assert (rt.statistics().workers.sent, rt.statistics().workers.kept_on_loop) == (0, 4)
    assert "Bearer fresh" in server.requests[0][1]
    assert caplog.text.count("cannot import Model") == 1


@pytest.mark.slow
async def test_killing_a_worker_under_load_crosses_and_loses_nothing():
    count, gate = 40, anyio.Event()

    def pieces(number):
        return [f"{number}.{step} " for step in range(20)]

    def script(prompt):
        # At the kill, odd sessions have shown half of their reply, and even ones nothing.
        number = int(prompt.messages[-1].text)
        shown = number % 2 * 10
        return [*pieces(number)[:shown], gate, *pieces(number)[shown:]]

    async with ScriptedServer(script) as server:
        model = OpenAIChat("m", base_url=server.base_url)
        async with opened(model) as rt, AsyncExitStack() as stack:
            streams = [chat(rt, str(number)).stream(str(number)) for number in range(count)]
            turns = [await stack.enter_async_context(stream) for stream in streams]
            await server.wait_for_calls(count)
            for number in range(1, count, 2):
                seen, reader = "", turns[number].text()
                while seen != "".join(pieces(number)[:10]):
                    seen += await anext(reader)
            (pid,) = rt.statistics().workers.pids
            os.kill(pid, signal.SIGKILL)
            gate.set()

            for number, turn in enumerate(turns):
                if number % 2:
                    with pytest.raises(ModelError, match="ended with code -9") as raised:
                        await turn.result()
                    assert raised.value.kind == "unavailable"
                else:
                    await turn.result()
                text = "".join(pieces(number)[: 10 if number % 2 else 20])
                history = await chat(rt, str(number)).history()
                assert [each.text for each in history] == [str(number), text]
            workers = rt.statistics().workers
            assert (workers.deaths, workers.calls, len(workers.pids)) == (1, 0, 1)
            assert rt.statistics().pool.running == 0
            assert pid not in workers.pids


@pytest.mark.slow
@on_one_loop
async def test_a_hung_worker_is_replaced_and_a_quiet_one_is_not(anyio_backend):
    async with opened(workers=2, max_silence=1) as rt, chat(rt, "quiet").stream("wait") as quiet:
        assert await anext(quiet.text()) == "waiting"
        with pytest.raises(ModelError, match="answered nothing for 1 s") as raised:
            await chat(rt).send("block")
        assert raised.value.kind == "unavailable"
        assert int((await chat(rt).send("where")).text) in rt.statistics().workers.pids
        assert (rt.statistics().workers.deaths, rt.statistics().workers.calls) == (1, 1)


HOST = """
import dataclasses, os, sys, anyio
from runtime import Agent, open_runtime
from tests.workers.models import Obedient

print("imported", flush=True)

@dataclasses.dataclass(frozen=True)
class Local(Obedient): ...

async def main():
    async with open_runtime(Agent(Obedient()), storage="memory://", call_workers=1) as rt:
        chat = rt.scope("acme", "ann").session("main")
        assert (await chat.send("where", agent=Agent(Local()))).text == str(os.getpid())
        async with chat.stream("block") as turn:
            await anext(turn.text())
            if not os.fork():  # This child outlives the host.
                sys.stdin.read()
                os._exit(0)
            print(*rt.statistics().workers.pids, flush=True)
            await anyio.sleep_forever()

anyio.run(main)
"""


@pytest.mark.slow
def test_a_worker_skips_the_hosts_script_and_ends_when_the_host_is_killed(tmp_path):
    (script := tmp_path / "host.py").write_text(HOST)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with Popen([sys.executable, script], stdin=PIPE, stdout=PIPE, env=environment) as host:
        try:
            assert host.stdout.readline() == b"imported\n"
            worker = psutil.Process(int(host.stdout.readline()))
        finally:
            host.kill()
        # A container's first process may never collect an orphan, so a zombie counts as ended.
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                psutil.wait_procs([worker], timeout=0.02)


@on_one_loop
async def test_a_worker_that_cannot_start_is_reported(anyio_backend, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(SessionRuntimeError, match="A call worker could not be started"):
        async with opened():
            pass


@pytest.mark.parametrize("number", [-1, 65, True, 1.0, "1", None])
def test_a_wrong_number_of_workers_is_refused(number):
    with pytest.raises(InvalidInputError, match="call_workers must be a whole number"):
        opened(workers=number)


@pytest.mark.slow
async def test_a_replacement_that_cannot_start_fails_its_calls_and_is_tried_again(monkeypatch):
    async with opened() as rt:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", shutil.which("false"))
            async with chat(rt).stream("wait") as turn:
                await anext(turn.text())
                os.kill(*rt.statistics().workers.pids, signal.SIGKILL)
                with pytest.raises(ModelError, match="ended with code -9"):
                    await turn.result()
            with pytest.raises(ModelError, match="ended with code 1"):
                await chat(rt).send("where")
        assert (int((await chat(rt).send("where")).text),) == rt.statistics().workers.pids


@on_one_loop
async def test_a_summary_is_written_in_a_worker(anyio_backend):
    agent = Agent(ScriptedModel("a"), memory=RollingSummary(model=Obedient()))
    async with open_runtime(agent, storage="memory://", call_workers=1) as rt:
        await chat(rt).append(dialogue(15))
        await chat(rt).send("Hi")
        assert (int(await chat(rt).summarize()),) == rt.statistics().workers.pids
