from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import NamedTuple

import anyio
import pytest

from runtime import ClosedError, OverloadedError, SessionKey, StorageError, open_supervisor
from runtime.jobs.queue import JobQueue, QueuePolicy, RunResult

pytestmark = pytest.mark.trio


class Ask(NamedTuple):
    job_key: str
    text: str = ""
    tenant: str = "acme"

    @property
    def key(self):
        return SessionKey(self.tenant, "u1", "default", self.job_key)


class Work:
    """Each run is recorded, takes `seconds`, and then returns or raises `result`."""

    def __init__(self, seconds=0, result=RunResult.DONE):
        self.seconds, self.result = seconds, result
        self.asked, self.times = [], []
        self.running = 0

    async def __call__(self, ask):
        self.asked.append(ask.job_key + ask.text)
        self.times.append(anyio.current_time())
        self.running += 1
        try:
            await anyio.sleep(self.seconds)
        finally:
            self.running -= 1
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


def join(earlier, later):
    return later._replace(text=earlier.text + later.text)


@asynccontextmanager
async def open_queue(run, sweep=None, **policy):
    policy = QueuePolicy(**{"max_jobs": 9, "max_jobs_of_tenant": 9, "sweep_interval": 60} | policy)
    async with open_supervisor() as actors:
        queue = JobQueue("tester", actors, policy, run, sweep and (lambda: sweep(queue)), join)
        queue.start()
        yield queue, actors


async def offer_a(queue):
    queue.offer(Ask("a"))


async def stopped(queue, ask):
    with pytest.raises(ClosedError, match="tester"):
        await queue.demand(ask)


async def test_requests_during_a_run_become_one_more_run_and_hold_up_no_other_key(autojump_clock):
    work = Work(10)
    async with open_queue(work) as (queue, _):
        for ask in (Ask("a", "1"), Ask("a", "2"), Ask("a", "3"), Ask("b")):
            queue.request(ask)
            await anyio.sleep(1)
        await anyio.sleep(50)
    assert (work.asked, work.times) == (["a1", "b", "a23"], [0, 3, 10])


async def test_a_demand_waits_for_a_run_that_began_after_it(autojump_clock):
    async with open_queue(Work(10)) as (queue, _):
        queue.request(Ask("a"))
        await anyio.sleep(1)
        await queue.demand(Ask("a"))
        assert anyio.current_time() == 20


async def test_a_failed_demand_is_raised_and_neither_logged_nor_retried(autojump_clock, caplog):
    work = Work(result=KeyError("bad"))
    async with open_queue(work) as (queue, actors):
        with pytest.raises(KeyError):
            await queue.demand(Ask("a"))
        await anyio.sleep(100)
        assert (work.asked, caplog.records, actors.statistics().crashes) == (["a"], [], 0)


async def test_jobs_are_bounded_in_all_and_for_each_tenant(autojump_clock):
    work = Work(10)
    async with open_queue(work, max_jobs=3, max_jobs_of_tenant=2) as (queue, _):
        for name, tenant in zip("abcde", "xxxyz", strict=True):
            queue.request(Ask(name, tenant=tenant))
        with pytest.raises(OverloadedError):
            await queue.demand(Ask("e", tenant="z"))
        await anyio.sleep(11)
        await queue.demand(Ask("f", tenant="x"))
    assert sorted(work.asked) == ["a", "b", "d", "f"]


async def test_a_failing_key_is_retried_then_swept_ever_more_rarely(autojump_clock):
    work = Work(result=KeyError())
    async with open_queue(work, offer_a, sweep_interval=1, max_backoff=100):
        await anyio.sleep(400)
    gaps = [later - earlier for earlier, later in zip(work.times, work.times[1:], strict=False)]
    assert gaps == pytest.approx([1, 2, 4, 8, 16, 32, 64, 100, 100], rel=0.21)


async def test_a_key_that_backs_off_holds_no_job_and_a_success_ends_its_retries(autojump_clock):
    work = Work(result=RunResult.TRY_LATER)
    async with open_queue(work, max_jobs=1) as (queue, _):
        queue.request(Ask("a"))
        await anyio.sleep(0.5)
        work.result = RunResult.DONE
        await queue.demand(Ask("b"))
        await queue.demand(Ask("a"))
        await anyio.sleep(100)
    assert work.asked == ["a", "b", "a"]


@pytest.mark.parametrize(("wait", "asked"), [(True, ["a1", "a123"]), (False, ["a1", "a2", "a3"])])
async def test_the_policy_says_whether_requests_wait_for_a_retry(autojump_clock, wait, asked):
    work = Work(0.2, KeyError())
    async with open_queue(work, requests_wait_for_retry=wait) as (queue, _):
        for text, pause in (("1", 0.1), ("2", 0.5), ("3", 0)):
            queue.request(Ask("a", text))
            await anyio.sleep(pause)
        work.result = RunResult.DONE
        await anyio.sleep(100)
    assert work.asked == asked


async def test_sweeps_skip_a_key_that_is_not_applicable(autojump_clock):
    work = Work(result=RunResult.NOT_APPLICABLE)
    async with open_queue(work, offer_a, max_backoff=150):
        await anyio.sleep(200)
    assert work.times == [0, 180]


async def test_tenants_whose_jobs_hang_leave_room_for_others(autojump_clock):
    policy = {"max_jobs": 1000, "max_jobs_of_tenant": 500, "keeps_room": True}
    async with open_queue(Work(999), **policy) as (queue, _):
        for tenant in map(str, range(104)):
            for n in range(600):
                queue.request(Ask(f"{tenant} {n}", tenant=tenant))
        assert [queue.count(str(n)) for n in range(104)] == [500, 250, 125, 25, *[1] * 100]
        with pytest.raises(OverloadedError):
            await queue.demand(Ask("a"))


async def test_a_sweep_can_be_woken_even_while_it_runs_and_survives_an_outage(autojump_clock):
    times = []

    async def sweep(queue):
        times.append(anyio.current_time())
        await anyio.sleep(5)
        raise StorageError("down")

    async with open_queue(Work(), sweep) as (queue, actors):
        for pause in (1, 1, 18):
            await anyio.sleep(pause)
            queue.sweep_now()
        await anyio.sleep(70)
        assert (times, actors.statistics().crashes) == ([0, 5, 20, 80], 0)


async def test_a_crash_ends_the_runs_and_the_next_instance_sweeps(autojump_clock):
    work, errors = Work(10), [KeyError()]

    async def sweep(queue):
        await anyio.sleep(1)
        if errors:
            raise errors.pop()
        queue.offer(Ask("a", "swept"))

    async with open_queue(work, sweep) as (queue, actors):
        await stopped(queue, Ask("a"))
        assert (anyio.current_time(), work.running) == (1, 0)
        await queue.demand(Ask("b"))
        assert (work.asked, actors.statistics().restarts) == (["a", "b", "aswept"], 1)


async def test_closing_cancels_the_runs_at_once_and_leaves_nobody_waiting(autojump_clock):
    work = Work(999)
    async with open_queue(work) as (queue, actors), anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(stopped, queue, Ask("a"))
            await anyio.sleep(1)
        await actors.close()
        assert (anyio.current_time(), work.running) == (2, 0)
        await stopped(queue, Ask("b"))


async def test_closing_between_two_instances_leaves_nobody_waiting(autojump_clock):
    async def sweep(queue):
        raise KeyError

    async with open_queue(Work(), sweep) as (queue, actors), anyio.create_task_group() as tasks:
        await anyio.sleep(0.01)
        tasks.start_soon(stopped, queue, Ask("a"))
        await anyio.sleep(0.01)
        assert actors.statistics().restarting == 1
        await actors.close()


async def test_a_run_does_not_see_the_context_of_its_caller():
    who, seen = ContextVar("who", default="nobody"), []

    async def run(ask):
        seen.append(who.get())
        return RunResult.DONE

    async with open_queue(run) as (queue, _):
        who.set("caller")
        await queue.demand(Ask("a"))
    assert seen == ["nobody"]


async def test_a_request_during_a_demand_is_not_lost_with_the_retry_that_it_calls_off(
    autojump_clock,
):
    work = Work(0.1, ValueError("down"))
    async with open_queue(work, requests_wait_for_retry=True) as (queue, _):
        queue.request(Ask("a", "1"))
        await anyio.sleep(0.2)
        work.result = RunResult.DONE
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(queue.demand, Ask("a", "2"))
            await anyio.sleep(0.05)
            queue.request(Ask("a", "3"))
        await anyio.sleep(30)
    assert work.asked == ["a1", "a2", "a3"]


async def test_a_tenants_retries_are_bounded_like_its_jobs(autojump_clock):
    work = Work(result=ValueError("down"))
    async with open_queue(work, max_jobs_of_tenant=3) as (queue, _):
        for number in range(20):
            queue.request(Ask(f"k{number}"))
            await anyio.sleep(0.01)
        queue.request(Ask("other", tenant="quiet"))
        await anyio.sleep(1.5)
    assert sorted(work.asked[21:]) == ["k0", "k1", "k2", "other"]
