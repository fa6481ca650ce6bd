import sqlite3
import threading
from concurrent.futures import CancelledError

import anyio
import pytest

from runtime import (
    Agent,
    ClosedError,
    ConflictError,
    RestartPolicy,
    WrongThreadError,
    open_runtime,
    open_supervisor,
)
from runtime.testing import ScriptedModel
from tests.actors.kit import ThreadDoer

pytestmark = pytest.mark.anyio
QUICK = RestartPolicy(backoff=1e-6)


def opened():
    return open_runtime(Agent(ScriptedModel(lambda prompt: "Hi")), storage="memory://")


async def test_every_hook_of_every_instance_runs_on_one_thread_that_then_ends():
    threads = []

    class Keeper(ThreadDoer):
        def on_start(self):
            self.db = sqlite3.connect(":memory:")

        def on_stop(self):
            self.db.close()
            threads.append(threading.current_thread())

    def leave(_):
        raise SystemExit

    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Keeper, restart=QUICK)
        with pytest.raises(RuntimeError, match="SystemExit"):
            await ref.ask(leave)
        assert await ref.ask(lambda actor: actor.db.execute("select 1").fetchone()) == (1,)
    first, second = threads
    assert first is second is not threading.current_thread()
    await anyio.to_thread.run_sync(first.join, 10)
    assert not first.is_alive()


async def test_a_thread_sets_timers_and_tells_without_a_portal():
    ticked = threading.Event()
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(ThreadDoer)
        await ref.ask(lambda _: ref.tell_nowait(lambda _: ref.after(0, lambda _: ticked.set())))
        assert await anyio.to_thread.run_sync(ticked.wait, 10)


async def test_a_thread_reaches_sessions_only_through_the_portal():
    async with opened() as rt:
        chat = rt.scope("acme", "ann").session("chat")
        ref = await rt.actors.spawn(ThreadDoer, restart=QUICK)
        assert (await ref.ask(lambda _: rt.portal.call(chat.send, "Hello"))).text == "Hi"
        for direct in (chat.send, ref.ask):
            with pytest.raises(WrongThreadError):
                await ref.ask(lambda _, direct=direct: anyio.run(direct, "Hello"))
        with pytest.raises(ConflictError):
            await ref.ask(lambda _: rt.portal.call(ref.ask, "myself"))


async def test_a_thread_that_sends_while_the_runtime_closes_is_refused_and_does_not_hang():
    replies = []

    class Parting(ThreadDoer):
        def on_stop(self):
            try:
                rt.portal.call(chat.send, "Bye")
            except ClosedError:
                replies.append("refused")

    async with opened() as rt:
        chat = rt.scope("acme", "ann").session("chat")
        await rt.actors.spawn(Parting)
    assert replies == ["refused"]


async def test_closing_leaves_a_thread_that_is_stuck_in_the_portal():
    entered, stopped = anyio.Event(), threading.Event()

    async def hang():
        entered.set()
        await anyio.sleep_forever()

    class Stuck(ThreadDoer):
        def receive(self, message):
            with pytest.raises(CancelledError):
                rt.portal.call(hang)

        def on_stop(self):
            stopped.set()

    async with opened() as rt:
        async with open_supervisor(grace=0.01) as supervisor:
            await (await supervisor.spawn(Stuck)).tell("go")
            await entered.wait()
        assert not stopped.is_set()
    assert await anyio.to_thread.run_sync(stopped.wait, 10)
