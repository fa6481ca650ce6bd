import asyncio
from contextvars import ContextVar
from functools import partial

import anyio
import pytest

from runtime import ClosedError, ConflictError, InvalidInputError, OverloadedError
from runtime.actors.restart import RestartPolicy
from runtime.actors.supervisor import open_supervisor
from tests.actors.kit import Doer, hold

pytestmark = pytest.mark.anyio
QUICK = RestartPolicy(backoff=1e-6)


async def refused(call, message, match=None):
    with pytest.raises(ClosedError, match=match):
        await call(message)


async def test_hooks_surround_the_messages_and_closing_drains_the_mailbox():
    log = []

    class Hooked(Doer):
        async def on_start(self):
            log.append("start")

        async def on_stop(self):
            log.append("stop")

    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(partial(Hooked, log), mailbox=2)
        assert (log, ref.name) == (["start"], "Hooked")
        for number in range(9):
            await ref.tell(number)
    assert log == ["start", *range(9), "stop"]
    await refused(ref.ask, 1)
    await refused(supervisor.spawn, Doer)


async def test_a_full_mailbox_refuses_or_holds_senders_in_order():
    log = []
    async with open_supervisor() as supervisor, anyio.create_task_group() as tasks:
        ref = await supervisor.spawn(partial(Doer, log), mailbox=1)
        release = await hold(ref)
        ref.tell_nowait(0)
        with pytest.raises(OverloadedError):
            ref.tell_nowait("refused")
        for number in (1, 2):
            tasks.start_soon(ref.tell, number)
            await anyio.wait_all_tasks_blocked()
        assert (log, supervisor.statistics().queued) == ([], 1)
        release.set()
    assert log == [0, 1, 2]


async def test_a_cancelled_sender_takes_its_message_back():
    log = []
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(partial(Doer, log), mailbox=1)
        release = await hold(ref)
        async with anyio.create_task_group() as tasks:
            for send in (ref.ask, ref.tell):
                tasks.start_soon(send, "withdrawn")
                await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        release.set()
    assert log == []


async def test_a_crash_reaches_its_asker_and_queued_mail_reaches_a_fresh_instance():
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Doer, restart=QUICK)
        with pytest.raises(KeyError):
            await ref.ask(KeyError())
        for message in ("old", KeyError(), "new"):
            ref.tell_nowait(message)
        assert await ref.ask(lambda actor: actor.log) == ["new"]
        assert supervisor.statistics().restarts == 2


async def test_giving_up_is_reported_and_leaves_nobody_waiting(caplog):
    reports, error = [], KeyError("bad")
    async with open_supervisor() as supervisor:
        other = await supervisor.spawn(Doer)
        ref = await supervisor.spawn(
            Doer,
            mailbox=2,
            restart=RestartPolicy(max_restarts=0),
            on_give_up=lambda *report: reports.append(report),
        )
        release = await hold(ref)
        await ref.tell(error)
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(refused, ref.ask, 1, "given up after KeyError")
            await anyio.wait_all_tasks_blocked()
            release.set()
        assert await other.ask(1) == 1
        assert (supervisor.statistics().given_up, supervisor.statistics().running) == (1, 1)
    assert reports == [("Doer", error)]
    assert "giving up" in caplog.text


async def test_a_wait_that_could_never_end_is_an_error():
    async with open_supervisor() as supervisor:
        a = await supervisor.spawn(Doer, restart=QUICK, mailbox=1)
        b = await supervisor.spawn(Doer, restart=QUICK)
        with pytest.raises(ConflictError, match="asking itself"):
            await a.ask(lambda _: a.ask(1))
        with pytest.raises(ConflictError):
            await a.ask(lambda _: b.ask(lambda _: a.ask(1)))
        with pytest.raises(OverloadedError):
            await a.ask(lambda _: a.tell_nowait(1) or a.tell(2))
        await a.ask(lambda _: a.stop())
        assert not a.running


async def test_an_actor_may_ask_one_that_it_has_just_answered():
    async with open_supervisor() as supervisor:
        a, b = await supervisor.spawn(Doer), await supervisor.spawn(Doer)
        release = await hold(b)
        await a.tell(lambda _: b.ask(1))
        await anyio.wait_all_tasks_blocked()
        release.set()
        assert await b.ask(lambda _: a.ask(2)) == 2


async def test_an_actor_sees_the_context_of_its_supervisor():
    who = ContextVar("who")
    who.set("supervisor")
    async with open_supervisor() as supervisor:
        who.set("spawner")
        ref = await supervisor.spawn(Doer)
        assert await ref.ask(lambda _: who.get()) == "supervisor"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stray_cancellation_is_a_crash():
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Doer, restart=QUICK)
        with pytest.raises(RuntimeError, match="cancelled"):
            await ref.ask(asyncio.CancelledError())
        await ref.ask(lambda _: asyncio.current_task().cancel())
        assert await ref.ask(1) == 1
        assert supervisor.statistics().crashes == 2


async def test_a_cancelled_host_cuts_the_work_short_but_runs_on_stop():
    log = []

    class Hooked(Doer):
        async def on_stop(self):
            await anyio.lowlevel.checkpoint()
            log.append("stop")

    with anyio.CancelScope() as scope:
        async with open_supervisor(grace=3600) as supervisor:
            await hold(await supervisor.spawn(Hooked))
            scope.cancel()
    assert log == ["stop"]


async def test_spawn_raises_what_the_first_start_raises():
    class Broken(Doer):
        async def on_start(self):
            raise KeyError

    async with open_supervisor() as supervisor:
        with pytest.raises(KeyError):
            await supervisor.spawn(Broken)
        assert supervisor.statistics().running == 0


async def test_bad_input_is_refused():
    class Sync(Doer):
        def receive(self, message): ...

    async with open_supervisor() as supervisor:
        for factory in (Doer(), dict, Sync):
            with pytest.raises(InvalidInputError):
                await supervisor.spawn(factory)
        for options in ({"mailbox": 0}, {"name": ""}, {"restart": 3}, {"on_give_up": 3}):
            with pytest.raises(InvalidInputError):
                await supervisor.spawn(Doer, **options)
