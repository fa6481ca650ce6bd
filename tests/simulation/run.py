"""Run one seed: the real runtime, on a virtual clock, with nothing left to chance."""

import logging
import random
import traceback
from contextlib import contextmanager
from itertools import count

import pytest
import trio
import trio.testing

from tests.simulation import feeds
from tests.simulation.callers import SESSIONS, Caller, connect
from tests.simulation.checker import Line, Violation, check
from tests.simulation.process import Process
from tests.simulation.world import World

# Virtual seconds, once the faults have stopped.
_PATIENCE = 200
_END_OF_TIME = 1000


def simulate(seed):
    """Return the world as the seed left it, and what the checker makes of that."""
    world = World(seed)
    clock = trio.testing.MockClock(autojump_threshold=0)
    with _seeded(world, clock), _logged_errors() as errors:
        try:
            trio.run(_main, world, clock, clock=clock)
        except Exception:
            errors.append(traceback.format_exc())
    return world, [*check(world.records), *(Violation(Line.ENDS, each) for each in errors)]


def report(seed, violations):
    """Empty for a seed that passed."""
    lines = [f"  [{line}] {detail}" for line, detail in violations[:5]]
    heading = f"Seed {seed} failed. Replay it: python -m tests.simulation --seed {seed}"
    return "\n".join([heading, *lines]) if lines else ""


@contextmanager
def _seeded(world, clock):
    def fork():
        return random.Random(world.random.getrandbits(64))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
        patch.setattr("trio._core._run._r", fork())
        patch.setattr("secrets.randbits", fork().getrandbits)
        jitter = fork()
        patch.setattr("random.random", jitter.random)
        patch.setattr("random.uniform", jitter.uniform)
        patch.setattr("time.time_ns", lambda: int(clock.current_time() * 1e9))
        # Polls are most of the cost of waiting out a crash, so most seeds make fewer.
        if world.random.random() < 0.9:
            for module in ("sessions.reconciler", "sessions.follower", "storage.base"):
                patch.setattr(f"runtime.{module}.POLL_INTERVAL", 0.5)
            patch.setattr("runtime.sessions.watcher._POLL_INTERVAL", 0.5)
            patch.setattr("runtime.jobs.adopter.SWEEP_INTERVAL", 2)
            patch.setattr("runtime.sessions.heartbeat.DEATH_CHECK_INTERVAL", 2)
        yield


@contextmanager
def _logged_errors():
    """No scripted fault is a surprise to the runtime, so it should log none as an error."""
    errors = []
    handler = logging.Handler()
    handler.emit = lambda record: errors.append(handler.format(record))
    logger = logging.getLogger("runtime")
    level = logger.level
    logger.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield errors
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


async def _main(world, clock):
    choice = world.random.choice
    names = world.random.sample(sorted(SESSIONS), choice((1, 1, 2, 3)))
    trio.lowlevel.spawn_system_task(_watchdog, clock)
    async with trio.open_nursery() as world.tasks:
        if world.setup.has_format_1:
            await _start_format_1(world)
        for slot, resume_name in zip("ABC", world.setup.resume_names, strict=False):
            world.tasks.start_soon(_keep_up, world, slot, resume_name)
        async with trio.open_nursery() as readers:
            for name in names * world.has_feeds:
                readers.start_soon(feeds.follow_session, world, name)
                readers.start_soon(feeds.follow_list, world, name)
            await _use(world, names)
            await _settle(world)
            if world.has_feeds:
                await feeds.record_stored_lists(world, names)
            readers.cancel_scope.cancel()
        for name in names:
            _, chat = await connect(world, name)
            world.records.histories[name] = await chat.history(replaced=True)
        world.over = True
        for process in world.processes:
            process.leave.set()


async def _watchdog(clock):
    """A shielded task that hangs cannot be cancelled, so break the event loop itself."""

    def give_up(deadline):
        raise TimeoutError("A runtime never closed.")

    await trio.sleep(_END_OF_TIME)
    clock.deadline_to_sleep_time = give_up


async def _start_format_1(world):
    """It could not open the database once a newer process had, so it is first and has one life."""
    process = Process(world, "old", is_format_1=True)

    async def upgrade():
        await world.dawdle(0.5, 1, 3, 6)
        world.random.choice((process.leave.set, process.leave.set, process.crash))()

    world.note("format 1")
    world.calm = True
    world.tasks.start_soon(process.run)
    await trio.testing.wait_all_tasks_blocked()
    world.calm = False
    world.tasks.start_soon(upgrade)


async def _keep_up(world, slot, resume_name):
    for life in count(1):
        await Process(world, f"{slot}{life}", resume_name).run()
        if world.over:
            return
        await world.dawdle(0.1, 1)


async def _use(world, names):
    choice = world.random.choice
    weights = {
        "ask": choice((1, 6)),
        "retry": choice((2, 8)),
        "ask_killer": choice((0, 0, 0, 1)) * any(world.setup.resume_names),
        "deploy": choice((0, 0, 1.5)),
        "append": choice((0, 2)),
        "save_then_ask": choice((0, 1)),
        "attach": choice((0, 2)),
        "summarize": choice((0, 1)),
        "delete": choice((0, 0, 1, 2.5)),
        "replace": 4 * world.has_edits,
    }
    gaps = choice(((0, 0, 0.1, 0.5), (0, 0.1, 0.5, 1), (0.1, 1, 2)))
    async with trio.open_nursery() as callers:
        actions = world.random.choices(list(weights), list(weights.values()), k=choice((5, 9, 13)))
        for action in actions:
            await world.dawdle(*gaps)
            callers.start_soon(Caller(world, choice(names)).act, action)
        await trio.sleep(1)
        world.calm = True
        callers.cancel_scope.relative_deadline = _PATIENCE
    if callers.cancel_scope.cancelled_caught:
        world.records.leftovers.append("A caller never got an answer.")


async def _settle(world):
    """Wait for quiet with every runtime still open, since closing would tidy up after a bug."""
    for _ in range(_PATIENCE // 2):
        if not (busy := _busy(world)) and not world.storage.has_open_turns:
            return
        await trio.sleep(2)
    world.records.leftovers += busy


def _busy(world):
    counts = {"calls in flight": world.in_flight}
    counts["seconds of outage"] = max(world.outage_ends - trio.current_time(), 0)
    for process in world.processes:
        statistics = process.runtime.statistics()
        counts[f"turns in {process.name}"] = statistics.registry.open_turns
        counts[f"slots in {process.name}"] = statistics.pool.running + statistics.pool.waiting
        counts[f"writes in {process.name}"] = statistics.storage.waiting
    return [f"{number} {what} are left." for what, number in counts.items() if number]
