from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
import pytest

from runtime import Agent, InvalidInputError, open_runtime, open_supervisor
from runtime.actors.schedules import AlignedInterval, Cron
from runtime.testing import ScriptedModel
from tests.actors.kit import Doer, hold
from tests.jobs.kit import LeaseStorage

pytestmark = pytest.mark.trio
either = pytest.mark.parametrize("durable", [False, True])
AGENT = Agent(ScriptedModel("a"))


@pytest.fixture(autouse=True)
def _wall_clock(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: round(anyio.current_time() * 1e9))


class World:
    """Processes on one storage, and the times at which they began a tick."""

    def __init__(self, durable, takes=0, **faults):
        self.storage, self.ticks = LeaseStorage(**faults), []
        self.takes, self._durable = takes, durable

    async def tick(self, actor):
        self.ticks.append(round(anyio.current_time()))
        await anyio.sleep(self.takes)

    @asynccontextmanager
    async def process(self):
        async with open_runtime(AGENT, storage=self.storage) as rt:
            ref = await rt.actors.spawn(Doer)
            ref.every(60, self.tick, name="job", durable=self._durable)
            yield ref

    async def run(self, start, stop):
        await anyio.sleep_until(start)
        async with self.process():
            await anyio.sleep_until(stop)

    async def run_all(self, *lives):
        async with anyio.create_task_group() as tasks:
            for life in lives:
                tasks.start_soon(self.run, *life)
        return self.ticks


@either
async def test_each_tick_runs_once_on_the_wall_clock_while_processes_come_and_go(
    durable, autojump_clock
):
    assert await World(durable).run_all((7, 130), (20, 190), (95, 250)) == [60, 120, 180, 240]


@either
async def test_a_tick_that_falls_due_while_another_process_is_busy_is_skipped(
    durable, autojump_clock
):
    assert await World(durable, takes=70).run_all((0, 290), (0, 290)) == [60, 180]


@either
async def test_a_cron_schedule_is_shared_and_names_are_independent(durable, autojump_clock):
    storage, log = LeaseStorage(), []
    async with open_runtime(AGENT, storage=storage) as a, open_runtime(AGENT, storage=storage) as b:
        for rt in (a, a, b):
            ref = await rt.actors.spawn(lambda: Doer(log))
            for name in "xy":
                ref.cron("*/2 * * * *", name, name=name, durable=durable)
        await anyio.sleep(250)
    assert sorted(log) == ["x", "x", "y", "y"]


@pytest.mark.parametrize(("durable", "ticks"), [(False, [240]), (True, [200, 240])])
async def test_only_a_durable_schedule_makes_up_for_missed_ticks_and_only_once(
    durable, ticks, autojump_clock
):
    assert await World(durable).run_all((0, 30), (200, 250), (200, 250)) == ticks


@pytest.mark.parametrize(("takes", "ticks"), [(3, [60]), (30, [60, 70])])
async def test_a_durable_tick_runs_again_only_if_the_stop_cut_it_short(
    takes, ticks, autojump_clock
):
    assert await World(True, takes).run_all((0, 61), (70, 80)) == ticks


async def test_a_durable_tick_that_is_still_queued_at_a_stop_runs_after_the_restart(autojump_clock):
    world = World(True)
    async with world.process() as ref:
        await hold(ref)
        await anyio.sleep(61)
    assert await world.run_all((70, 80)) == [70]


@pytest.mark.parametrize(("durable", "runs"), [(False, 0), (True, 1)])
async def test_only_a_durable_tick_outlives_the_process_that_held_it(durable, runs, autojump_clock):
    world = World(durable)
    async with world.process():
        await anyio.sleep(59)
        await world.storage.beat(7)
        assert await world.storage.take_lease("schedule:job", 7, None if durable else 60)
        await anyio.sleep(9)
        assert not world.ticks
        await anyio.sleep(10)
        assert len(world.ticks) == runs
        await anyio.sleep(50)
    assert world.ticks[runs:] == [120]


@either
async def test_the_timer_outlives_an_outage_and_one_tick_stands_for_it(durable, autojump_clock):
    world = World(durable)
    async with world.process(), anyio.create_task_group() as tasks:
        await anyio.sleep(30)
        tasks.start_soon(world.run, 30, 249)
        await anyio.sleep(1)
        world.storage.down = True
        await anyio.sleep(168.9)
        world.storage.down = False
        await anyio.sleep(50)
    assert world.ticks == [200, 240]


@pytest.mark.parametrize("schedule", [AlignedInterval(60), Cron("* * * * *", "UTC")])
async def test_processes_that_come_back_at_different_times_pick_the_same_tick(schedule):
    assert {schedule.latest(60, 200.1), schedule.latest(120, 200.9)} == {180}


@either
async def test_a_failed_release_neither_repeats_a_tick_nor_blocks_the_next(durable, autojump_clock):
    world = World(durable)
    async with world.process() as first:
        await anyio.sleep(30)
        world.storage.failing_releases = 3
        await anyio.sleep(31)
        await first.stop()
        assert await world.run_all((61, 130)) == [60, 120]


async def test_a_durable_tick_survives_a_claim_whose_answer_was_lost(autojump_clock):
    world = World(True)
    async with world.process():
        await anyio.sleep(30)
        world.storage.lost_takes = 1
        await anyio.sleep(40)
    assert world.ticks == [61]


async def test_a_durable_tick_that_crashes_its_actor_is_not_delivered_again(autojump_clock):
    async with open_runtime(AGENT, storage="memory://") as rt:
        (await rt.actors.spawn(Doer)).every(60, ValueError(), name="job", durable=True)
        await anyio.sleep(130)
        assert rt.actors.statistics().crashes == 2


async def test_one_process_scans_for_each_tick_of_retention(monkeypatch, autojump_clock):
    storage, scans = LeaseStorage(), []

    async def scan(asked):
        scans.append(anyio.current_time())
        return []

    monkeypatch.setattr(storage, "scan", scan)
    options = {"storage": storage, "retention": timedelta(seconds=100)}
    async with open_runtime(AGENT, **options), open_runtime(AGENT, **options):
        await anyio.sleep(25)
    assert scans == [0, 0, 10, 20]


async def test_a_name_needs_storage_and_durable_needs_a_name():
    async with open_supervisor() as actors:
        ref = await actors.spawn(Doer)
        for options, mend in (
            ({"name": "job"}, "rt.actors"),
            ({"durable": True}, "Give it a `name`"),
            ({"name": ""}, "empty"),
            ({"name": "job", "durable": "no"}, "True or False"),
        ):
            with pytest.raises(InvalidInputError, match=mend):
                ref.every(1, None, **options)


async def test_processes_agree_on_the_beats_of_a_fractional_interval():
    schedule, due = AlignedInterval(0.1), 1.8e9
    for _ in range(1000):
        last, due = due, schedule.next_due(due, due)
        assert due == schedule.next_due(last + 0.05, last + 0.05)
