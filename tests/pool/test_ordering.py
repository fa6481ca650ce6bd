"""When tasks start and how they end, on a virtual clock."""

import gc

import pytest
import trio

from runtime import (
    ClosedError,
    InvalidInputError,
    Limits,
    OverloadedError,
    TaskCancelledError,
    TaskError,
    open_pool,
)
from tests.pool.tasks import call_shared, nap, shared

pytestmark = pytest.mark.trio
ONE = Limits(max_concurrency=1)


async def results(handles):
    return [await handle.result() for handle in handles]


async def test_priority_orders_waiting_tasks(autojump_clock):
    async with open_pool(ONE) as pool:
        handles = [pool.submit(nap(1), priority=p) for p in ("low", "idle", "low", "high")]
        assert await results(handles) == [0, 3, 2, 1]


async def test_cancelling_frees_the_slot_whether_waiting_or_running(autojump_clock):
    async with open_pool(ONE) as pool:
        doomed = [pool.submit(nap(9)), pool.submit(nap(9)), pool.submit(nap(9), delay=5)]
        last = pool.submit(nap(0))
        await trio.sleep(1)
        assert [handle.status for handle in doomed] == ["running", "waiting", "waiting"]
        for handle in doomed:
            handle.cancel()
        assert await last.result() == 1
        for handle in doomed:
            with pytest.raises(TaskCancelledError):
                await handle.result()


async def test_a_time_limit_counts_only_the_run(autojump_clock):
    async with open_pool(ONE) as pool:
        pool.submit(nap(5))
        with pytest.raises(TimeoutError):
            await pool.run(nap(9), timeout=2)
        assert trio.current_time() == 7


async def test_delays_and_dependencies_hold_no_slot(autojump_clock):
    async with open_pool(ONE) as pool:
        late = pool.submit(nap(1), delay=5)
        follower = pool.submit(nap(1), after=[late])
        assert await results([pool.submit(nap(1)), late, follower]) == [0, 5, 6]


async def test_a_failure_cancels_a_long_chain_of_followers_at_once(autojump_clock):
    async with open_pool() as pool:
        slow, last = pool.submit(nap(5)), pool.submit(nap(1, fail=True))
        for _ in range(1500):
            last = pool.submit(nap(1), after=[slow, last])
        with pytest.raises(TaskCancelledError) as caught:
            await last.result()
        assert (type(caught.value.__cause__), trio.current_time()) == (KeyError, 1)


async def test_a_group_keeps_its_order_and_fails_together(autojump_clock):
    async with open_pool(Limits(max_concurrency=2)) as pool:
        group = pool.submit_group([nap(5), nap(1), nap(1)])
        assert [n async for n in group.progress()] == [1, 2, 3]
        assert await group.result() == [0, 0, 1]
        assert await pool.run_group([]) == []
        with pytest.raises(KeyError):
            await pool.run_group([nap(9), nap(1, fail=True), nap(9)])
        assert (trio.current_time(), pool.statistics().started) == (6, 5)
        with trio.move_on_after(1):
            await pool.run_group([nap(9)] * 3)
    assert trio.current_time() == 7


async def test_a_sequence_keeps_its_order_past_priorities_and_failures(autojump_clock):
    async with open_pool() as pool:
        sequence = pool.sequence()
        failing = sequence.submit(nap(1, fail=True))
        handles = [sequence.submit(nap(1), priority=p) for p in ("low", "high")]
        assert await results(handles) == [1, 2]
        with pytest.raises(KeyError):
            await failing.result()


async def test_a_runner_has_its_own_limits(autojump_clock):
    async with open_pool() as pool:
        runner = pool.runner(2, max_waiting=1)
        handles = [runner.submit(nap(1)) for _ in range(3)]
        with pytest.raises(OverloadedError, match="max_waiting"):
            runner.submit(nap(1))
        assert await results(handles) == [0, 0, 1]


async def test_periodic_runs_never_overlap_or_pile_up_or_delay_closing(autojump_clock):
    async with open_pool() as pool:
        progress = pool.repeat(nap(2.5), every=1).progress()
        assert [await anext(progress) for _ in range(3)] == [1, 4, 7]
    assert trio.current_time() == 9.5


async def test_a_periodic_task_outlasts_its_failures_until_cancelled(autojump_clock, caplog):
    async with open_pool() as pool:
        series = pool.repeat(nap(0, fail=True), every=1)
        await trio.sleep(3.5)
        series.cancel()
        await trio.sleep(5)
        assert (series.status, caplog.text.count("will run again")) == ("cancelled", 3)


async def test_one_tenant_cannot_fill_the_queue(autojump_clock):
    async with open_pool(Limits(max_pending=8)) as pool:
        with pytest.raises(InvalidInputError, match="ever"):
            pool.submit_group([nap(1)] * 7, tenant="a")
        pool.submit_group([nap(1)] * 6, tenant="a")
        with pytest.raises(OverloadedError, match="share"):
            pool.submit(nap(1), tenant="a", delay=1)
        await pool.run(nap(2), tenant="b")
        await pool.run_group([nap(1)] * 6, tenant="a")


async def test_leaving_gives_a_grace_period_and_then_cancels(autojump_clock):
    async with open_pool(Limits(shutdown_grace=3)) as pool:
        quick, slow = pool.submit(nap(2)), pool.submit(nap(9))
    assert (await quick.result(), trio.current_time()) == (0, 3)
    with pytest.raises(ClosedError):
        await slow.result()
    with pytest.raises(ClosedError):
        pool.submit(nap(0))


async def test_tasks_that_await_tasks_do_not_deadlock_a_full_pool_or_pass_its_limit(autojump_clock):
    async def parent():
        await pool.run_group([nap(1), nap(1)])
        await trio.sleep(1)

    shared["f"] = parent
    async with open_pool(ONE) as pool:
        await pool.run_group([call_shared("f")] * 3, timeout=99)
        assert (trio.current_time(), pool.statistics().running) == (9, 0)


async def test_a_task_that_would_wait_for_itself_is_refused(autojump_clock):
    async with open_pool() as pool:
        sequence = pool.sequence()
        shared["f"] = lambda: sequence.run(nap(0))
        with pytest.raises(TaskError, match="cycle"):
            await sequence.run(call_shared("f"), timeout=99)
        first = pool.submit(call_shared("f"), timeout=99)
        shared["f"] = pool.submit(nap(0), after=[first]).result
        with pytest.raises(TaskError, match="cycle"):
            await first.result()


async def test_a_failure_that_nobody_asks_for_is_logged(autojump_clock, caplog):
    gc.collect()
    caplog.clear()
    async with open_pool() as pool:
        pool.submit(nap(0, fail=True))
    gc.collect()
    assert "nobody asked" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"tenant": ""}, {"priority": "now"}, {"timeout": 0}, {"delay": -1}, {"after": [1]}, {"x": 1}],
)
async def test_a_wrong_option_is_refused_at_once(autojump_clock, options):
    async with open_pool() as pool:
        with pytest.raises(InvalidInputError):
            pool.submit(nap(0), **options)


async def test_a_periodic_task_begun_while_the_pool_closes_harms_nothing(autojump_clock):
    async def late():
        await trio.sleep(1)
        ticks = pool.repeat(nap(0), every=0.1)
        await trio.sleep(1)
        return ticks.status

    shared["f"] = late
    async with open_pool() as pool:
        handle = pool.submit(call_shared("f"))
    assert handle.status == "completed"
    assert await handle.result() == "cancelled"
