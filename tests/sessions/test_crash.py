import sys

import anyio
import pytest

from runtime import Agent, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import session, statuses, texts

VICTIM = """
import os, signal, sys, anyio
from runtime import Agent, open_runtime
from runtime.testing import ScriptedModel

async def main():
    model = ScriptedModel(["a1", ["half", anyio.Event()]])
    async with open_runtime(Agent(model), storage=sys.argv[1]) as rt:
        chat = rt.scope("acme", "u1").session("chat")
        await chat.send("q1")
        turn = await chat.start("q2")
        await chat.start("q3")
        await anext(turn.text())
        os.kill(os.getpid(), signal.SIGKILL)

anyio.run(main)
"""


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Ten real seconds: once is enough.
async def test_after_kill_9_every_question_is_kept_and_the_session_answers(sqlite, anyio_backend):
    victim = await anyio.run_process([sys.executable, "-c", VICTIM, sqlite], check=False)
    assert victim.returncode == -9, victim.stderr
    model = ScriptedModel("a4")
    async with open_runtime(Agent(model), storage=sqlite) as rt:
        with anyio.fail_after(15):
            await session(rt).send("q4")
        assert texts(await session(rt).history()) == ["q1", "a1", "q2", "q3", "q4", "a4"]
        assert await statuses(session(rt)) == ["completed", *["interrupted"] * 2, "completed"]
    assert texts(model.prompts[0]) == ["q1", "a1", "q4"]
