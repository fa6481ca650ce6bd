"""Several runtimes on one storage, on a virtual clock."""

import anyio
import pytest
import trio

from runtime import (
    Agent,
    ClosedError,
    InvalidInputError,
    Limits,
    SessionBusyError,
    StorageError,
    TurnCancelledError,
    open_runtime,
)
from runtime.storage.base import DEFAULT_SILENCE
from runtime.storage.writes import Accept, End
from runtime.testing import ScriptedModel
from tests.kit import Connection, FlakyStorage, first_piece, once, session, statuses, texts

pytestmark = pytest.mark.trio


def runtime(storage, script=None, **limits):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    return open_runtime(Agent(model), storage=storage, limits=Limits(**limits))


def silence(storage, rt):
    """Stop the beats and the notices of `rt`, as a pause of its process would."""
    resumed = anyio.Event()

    def held(method):
        async def call(process, *args):
            if process == rt._services.process:
                await resumed.wait()
            return await method(process, *args)

        return call

    storage.beat, storage.take_notices = held(storage.beat), held(storage.take_notices)
    return resumed


async def test_a_silent_process_is_given_up_after_ten_seconds_and_its_late_reply_is_fenced(
    autojump_clock,
):
    storage, go = FlakyStorage(), anyio.Event()
    async with runtime(storage, [[go, "late"]]) as paused, runtime(storage) as live:
        silence(storage, paused)
        stuck = await session(paused).start("q1")
        began = anyio.current_time()
        await session(live).send("q2")
        assert 10 <= anyio.current_time() - began <= 13
        go.set()
        with pytest.raises(ClosedError, match="interrupted"):
            await stuck.result()
        assert texts(await session(live).history()) == ["q1", "q2", "You said: q2"]


async def test_a_process_that_was_given_up_learns_it_when_it_resumes(autojump_clock):
    storage = FlakyStorage()
    async with runtime(storage, [[anyio.Event()]]) as paused, runtime(storage):
        resumed = silence(storage, paused)
        turn = await session(paused).start("q")
        await anyio.sleep(30)
        resumed.set()
        with anyio.fail_after(1), pytest.raises(ClosedError):
            await turn.result()


async def test_an_outage_does_not_make_live_processes_interrupt_each_other(autojump_clock):
    storage = FlakyStorage()
    async with runtime(storage) as one:
        await anyio.sleep(1)
        async with runtime(storage, [[90, "a"]]) as other:
            turn = await session(other).start("q")
            await anyio.sleep(20.5)
            storage.down = True
            await anyio.sleep(30)
            storage.down = False
            assert (await turn.result()).text == "a"
        assert await statuses(session(one)) == ["completed"]


@pytest.mark.parametrize(("fault", "kind"), [("fail", End), ("lose_answer", Accept)])
async def test_a_failed_or_uncertain_commit_does_not_leave_the_session_stuck(
    fault, kind, autojump_clock
):
    storage = FlakyStorage()
    setattr(storage, fault, once(kind))
    async with runtime(storage) as rt:
        with pytest.raises(StorageError):
            await session(rt).send("q1")
        with anyio.fail_after(1):
            await session(rt).send("q2")
        assert await statuses(session(rt)) == ["interrupted", "completed"]


async def test_a_turn_queued_behind_an_uncertain_commit_runs_and_sees_it(autojump_clock):
    storage, model = FlakyStorage(), ScriptedModel([[1, "a1"], "a2"])
    storage.lose_answer = once(End)
    async with runtime(storage, model) as rt:
        await session(rt).start("q1")
        await session(rt).send("q2")
    assert texts(model.prompts[1]) == ["q1", "a1", "q2"]


async def test_two_processes_take_turns_in_one_session_and_neither_is_stale(autojump_clock):
    storage, model = FlakyStorage(), ScriptedModel("a", delay=1)
    async with runtime(storage, model) as one, runtime(storage, model) as two:
        turns = [await session(rt).start(f"q{n}") for n, rt in enumerate([one, two, two, one])]
        await turns[-1].result()
        await session(two).delete()
        await session(two).send("new")
        await session(one).send("last")
    assert texts(model.prompts[3]) == ["q0", "a", "q1", "a", "q2", "a", "q3"]
    assert texts(model.prompts[-1]) == ["new", "a", "last"]
    assert model.peak == 1


async def test_another_process_can_follow_cancel_and_delete(autojump_clock):
    storage = FlakyStorage()
    async with (
        runtime(storage, lambda prompt: ["so far", anyio.Event()]) as one,
        runtime(storage, max_pending_per_session=1) as two,
    ):
        await first_piece(await session(one).start("q1"))
        with pytest.raises(SessionBusyError):
            await session(two).send("no room")
        remote = await session(two).turn(1)
        await remote.cancel()
        assert (remote.status, await first_piece(remote)) == ("cancelled", "so far")

        turns = await session(one).start("q2"), await session(two).turn(2)
        await session(two).delete()
        for turn in turns:
            with anyio.fail_after(1), pytest.raises(TurnCancelledError, match="deleted"):
                await turn.result()


async def test_an_idle_runtime_wakes_only_to_beat(autojump_clock):
    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    async with runtime("memory://") as rt:
        await session(rt).send("q")
        await anyio.sleep(1)
        trio.lowlevel.add_instrument(steps := Steps())
        await anyio.sleep(60)
        trio.lowlevel.remove_instrument(steps)
    assert 30 <= steps.count <= 30 * 4


async def test_a_process_keeps_beating_while_its_commit_is_blocked(autojump_clock):
    storage = FlakyStorage()
    async with runtime(storage, [[anyio.Event()]]) as dead, runtime(storage, [[60, "a"]]) as live:
        silence(storage, dead)
        await session(dead, "abandoned").start("q")
        await session(live).start("q")
        storage.hold = anyio.Event()
        await anyio.sleep(40)
        last_beat = storage._alive_until[live._services.process] - DEFAULT_SILENCE
        storage.hold.set()
        assert anyio.current_time() - last_beat <= 2


@pytest.mark.parametrize(("declared", "of_peer"), [(1, 1), (1, 60), (60, 1), (60, 60)])
async def test_a_process_is_given_up_after_the_silence_that_it_declared(
    declared, of_peer, autojump_clock
):
    storage = FlakyStorage()
    async with (
        runtime(storage, [[anyio.Event()]], max_silence=declared) as paused,
        runtime(storage, max_silence=of_peer) as live,
    ):
        await session(paused).start("q1")
        await anyio.sleep(70)
        silence(storage, paused)
        began = anyio.current_time()
        await session(live).send("q2")
        assert 0.8 * declared <= anyio.current_time() - began <= 1.3 * declared


@pytest.mark.parametrize("outage", [1.5, 4, 100])
@pytest.mark.parametrize(("first_back", "last_back"), [(60, 1), (1, 60)])
async def test_an_outage_does_not_make_processes_of_different_silences_interrupt_each_other(
    first_back, last_back, outage, autojump_clock
):
    storage = FlakyStorage()
    async with (
        runtime(storage, [[300, "a"]], max_silence=last_back) as slow,
        runtime(storage, max_silence=first_back),
    ):
        turn = await session(slow).start("q")
        await anyio.sleep(70.1)
        storage.down, resumed = True, silence(storage, slow)
        await anyio.sleep(outage)
        storage.down = False
        await anyio.sleep(0.7 * last_back)
        resumed.set()
        assert (await turn.result()).text == "a"


async def test_a_long_silence_still_beats_as_often_as_format_1_expects(autojump_clock):
    storage = Connection(FlakyStorage())
    async with runtime(storage, max_silence=600):
        await anyio.sleep(21)
    assert storage.calls["beat"] == 11


@pytest.mark.parametrize("seconds", [0, 0.1, -1, float("inf"), float("nan")])
async def test_a_silence_that_no_heartbeat_could_keep_is_refused(seconds):
    with pytest.raises(InvalidInputError, match="max_silence"):
        Limits(max_silence=seconds)
