import anyio
import pytest
import trio

from runtime import ClosedError, RestartPolicy, open_supervisor
from tests.actors.kit import Doer, hold

pytestmark = [pytest.mark.trio]
now = anyio.current_time


@pytest.fixture
def times():
    return []


async def test_slow_ticks_neither_overlap_nor_pile_up(autojump_clock, times):
    async def tick(_):
        times.append(now())
        await anyio.sleep(25 if len(times) == 1 else 1)

    async with open_supervisor() as supervisor:
        (await supervisor.spawn(Doer)).every(10, tick)
        await anyio.sleep(65)
    assert times == [10, 40, 50, 60]


async def test_a_timer_fires_once_even_through_a_full_mailbox(autojump_clock, times):
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Doer, mailbox=1)
        await ref.tell(lambda _: anyio.sleep(8))
        await ref.tell("filler")
        ref.after(5, lambda _: times.append(now()))
        await anyio.sleep(100)
    assert times == [8]


async def test_cancelling_a_timer_takes_back_its_queued_tick(autojump_clock, times):
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Doer)
        release = await hold(ref)
        timer = ref.every(1, times.append)
        await anyio.sleep(9)
        assert supervisor.statistics().queued == 1
        timer.cancel()
        release.set()
        await anyio.sleep(9)
    assert times == []


async def test_an_instance_takes_its_own_timers_with_it_and_leaves_the_others(
    autojump_clock, times
):
    class Ticker(Doer):
        async def on_start(self):
            self.ref.every(10, lambda _: times.append(("own", now())))

    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Ticker, restart=RestartPolicy(backoff=1))
        ref.every(12, lambda _: times.append(("outer", now())))
        ref.after(2, KeyError())
        await anyio.sleep(20)
    assert times == [("outer", 12), ("own", 13)]


async def test_cron_follows_the_wall_clock_through_its_jumps(autojump_clock, times):
    hour, offset = 3600, 0
    async with open_supervisor(clock=lambda: now() + offset) as supervisor:
        ref = await supervisor.spawn(Doer)
        ref.cron("0 * * * *", lambda _: times.append((now() + offset) / hour))
        await anyio.sleep(1.5 * hour - 30)
        offset += 10 * hour  # One tick stands for the ten that were missed.
        await anyio.sleep(hour)
        offset -= hour  # Twelve o'clock comes again.
        await anyio.sleep(2 * hour)
        offset -= 10 * hour  # A correction.
        await anyio.sleep(hour)
    assert times == [1, 11.5, 12, 13, 4]


async def test_restarts_back_off_and_a_failed_start_counts(autojump_clock, times):
    class Fragile(Doer):
        async def on_start(self):
            times.append(now())
            if len(times) > 1:
                raise OSError

    given_up = anyio.Event()

    async def report(name, error):
        given_up.set()

    async with open_supervisor() as supervisor:
        policy = RestartPolicy(max_restarts=3, backoff=1)
        ref = await supervisor.spawn(Fragile, restart=policy, on_give_up=report)
        await ref.tell(KeyError())
        await given_up.wait()
    assert times == [0, 1, 3, 7]


async def test_closing_is_bounded_and_leaves_no_asker_waiting(autojump_clock, times):
    class Stuck(Doer):
        async def on_stop(self):
            await anyio.sleep_forever()

    async def ask(ref):
        with pytest.raises(ClosedError):
            await ref.ask(lambda _: anyio.sleep_forever())
        times.append(now())

    async with anyio.create_task_group() as tasks, open_supervisor(grace=2) as supervisor:
        for _ in range(2):
            ref = await supervisor.spawn(Stuck)
            tasks.start_soon(ask, ref)
            tasks.start_soon(ask, ref)
        await anyio.wait_all_tasks_blocked()
    assert (times, now()) == ([2, 2, 4, 4], 4)


async def test_stopping_does_not_wait_out_a_backoff(autojump_clock):
    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Doer, restart=RestartPolicy(backoff=20))
        await ref.tell(KeyError())
        await anyio.sleep(1)
        assert supervisor.statistics().restarting == 1
        await ref.stop()
        assert now() == 1


async def test_an_idle_actor_causes_no_wake_ups(autojump_clock):
    async with open_supervisor() as supervisor:
        (await supervisor.spawn(Doer)).after(1, "tick")
        await anyio.sleep(2)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")


async def test_on_give_up_can_close_the_supervisor(autojump_clock, times):
    async def close(name, error):
        await supervisor.close()
        times.append(now())

    async with open_supervisor() as supervisor:
        ref = await supervisor.spawn(Doer, restart=RestartPolicy(max_restarts=0), on_give_up=close)
        await ref.tell(KeyError())
        await anyio.sleep(60)
    assert times == [0]
