"""A real process, and a real `kill -9`."""

import sys

import anyio
import pytest

from runtime import Agent, OpenAIChat, open_runtime
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.testing import ScriptedServer
from runtime.values.messages import NO_REPLY
from tests.kit import session, statuses, texts

# One session dies in mid-stream, and one at each point of a round with two calls.
VICTIM = """
import os, signal, sys, anyio
from runtime import Agent, ToolContext, open_runtime
from runtime.testing import ScriptedModel, ToolCall

async def step(n: int, ctx: ToolContext):
    if n >= ctx.context:
        await anyio.sleep_forever()
    return f"done {n}"

def script(prompt):
    calls = [ToolCall(f"c{n}", "step", '{"n": %d}' % n) for n in range(2)]
    return {"q1": "a1", "round": calls}.get(prompt.messages[-1].text, ["half", anyio.Event()])

async def main():
    async with open_runtime(Agent(ScriptedModel(script), tools=[step]), storage=sys.argv[1]) as rt:
        me = rt.scope("acme", "u1")
        await me.session("chat").send("q1")
        await anext((await me.session("chat").start("q2")).text())
        await me.session("chat").start("q3")
        for name, finished in (("0", 0), ("1", 1), ("2", 2), ("retried", 1)):
            turn = await me.session(name).start("round", context=finished, request_id="r")
            events = turn.events()
            for _ in range(2 + finished):
                await anext(events)
        os.kill(os.getpid(), signal.SIGKILL)

anyio.run(main)
"""


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # It is slow: once is enough.
@pytest.mark.slow
async def test_after_kill_9_all_that_was_committed_is_kept_and_sessions_answer(
    sqlite, anyio_backend
):
    victim = await anyio.run_process([sys.executable, "-c", VICTIM, sqlite], check=False)
    assert victim.returncode == -9, victim.stderr
    async with (
        ScriptedServer("ok", strict=True) as server,
        open_runtime(Agent(OpenAIChat("m", base_url=server.base_url)), storage=sqlite) as rt,
    ):
        with anyio.fail_after(15):
            await session(rt, "retried").send("round", request_id="r")
            for name in ("chat", "0", "1", "2"):
                await session(rt, name).send("next")
        assert texts(await session(rt).history()) == ["q1", "a1", "q2", "q3", "next", "ok"]
        assert await statuses(session(rt)) == ["completed", *["interrupted"] * 2, "completed"]
    assert [texts(prompt) for prompt in server.prompts] == [
        ["round", "", "done 0", UNKNOWN_OUTCOME],
        ["q1", "a1", "next"],
        ["round", "", UNKNOWN_OUTCOME, UNKNOWN_OUTCOME, NO_REPLY.text, "next"],
        ["round", "", "done 0", UNKNOWN_OUTCOME, NO_REPLY.text, "next"],
        ["round", "", "done 0", "done 1", NO_REPLY.text, "next"],
    ]
