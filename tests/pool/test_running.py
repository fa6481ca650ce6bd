"""Tasks on the loop, in threads, in processes and on executors."""

import asyncio
import contextvars
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import anyio
import pytest
from anyio.from_thread import BlockingPortal

from runtime import (
    InvalidInputError,
    Limits,
    TaskCancelledError,
    TaskError,
    WrongThreadError,
    open_pool,
    task,
)
from runtime.pool.processes import count_cores
from tests.pool.tasks import (
    add,
    call_shared,
    call_shared_in_thread,
    in_process,
    in_thread,
    nap,
    on_loop,
    shared,
)

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@task
def liar() -> int:
    return "one"


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("act", [on_loop, in_thread, in_process], ids=repr)
async def test_values_progress_and_errors_pass_alike_everywhere(act):
    async with open_pool() as pool:
        mine = [0]
        handle = pool.submit(act("append", mine))
        mine.append("later")
        (await handle.result()).append("changed")
        assert (await handle.result(), mine) == ([0, 1], [0, "later"])
        assert [n async for n in pool.submit(act("count", 3)).progress()] == [0, 1, 2]
        with pytest.raises(KeyError):
            await pool.run(act("raise", KeyError("k")))
        with pytest.raises(TaskError, match="SystemExit"):
            await pool.run(act("exit"))
        with pytest.raises((TaskError, RuntimeError)):
            await pool.run(act("raise", asyncio.CancelledError()))
        with pytest.raises(InvalidInputError, match=r"result.*cannot be serialized"):
            await pool.run(act("lock"))
        assert await pool.run(add(1, 2)) == 3


async def test_a_result_is_checked_and_unread_progress_is_bounded():
    async with open_pool() as pool:
        with pytest.raises(InvalidInputError, match="result of liar"):
            await pool.run(liar())
        handle = pool.submit(in_thread("count", 1000))
        await handle.result()
        assert [n async for n in handle.progress()] == list(range(744, 1000))


@on_asyncio
async def test_a_task_that_cancels_its_own_asyncio_task_fails_alone():
    async def cancel_self():
        asyncio.current_task().cancel()

    shared["f"] = cancel_self
    async with open_pool() as pool:
        with pytest.raises(RuntimeError):
            await pool.run(call_shared("f"))
        assert await pool.run(add(1, 2)) == 3


@on_asyncio
async def test_a_native_cancel_of_the_caller_cancels_the_task():
    async with open_pool() as pool:
        caller = asyncio.create_task(pool.run(nap(1000)))
        await anyio.wait_all_tasks_blocked()
        caller.cancel()
        await anyio.wait_all_tasks_blocked()
        assert pool.statistics().running == 0


async def test_tasks_see_the_context_of_the_pool_and_not_of_the_submitter():
    who = contextvars.ContextVar("who")

    async def read():
        return who.get()

    shared.update(f=read, g=who.get)
    who.set("pool")
    async with open_pool() as pool:
        who.set("request")
        assert await pool.run_group([call_shared("f"), call_shared_in_thread("g")]) == ["pool"] * 2


async def test_sixty_threads_run_at_once_and_none_is_left():
    shared["f"] = threading.Barrier(60, timeout=20).wait
    async with open_pool() as pool:
        assert sorted(await pool.run_group([call_shared_in_thread("f")] * 60)) == list(range(60))
    assert not [thread for thread in threading.enumerate() if "runtime-task" in thread.name]


async def test_a_thread_past_its_time_limit_holds_its_slot_until_it_returns():
    release = threading.Event()
    shared["f"] = release.wait
    async with open_pool(Limits(max_concurrency=1)) as pool:
        try:
            with pytest.raises(TimeoutError):
                await pool.run(call_shared_in_thread("f"), timeout=0.1)
            behind = pool.submit(add(1, 2))
            await anyio.wait_all_tasks_blocked()
            assert behind.status == "waiting"
        finally:
            release.set()
        assert await behind.result() == 3


async def test_a_thread_is_signalled_when_the_pool_closes():
    async with open_pool(Limits(shutdown_grace=0)) as pool:
        handle = pool.submit(in_thread("spin"))
        await anext(handle.progress())
    assert handle.status == "cancelled"


async def test_a_thread_reaches_a_full_pool_only_through_a_portal():
    async with open_pool(Limits(max_concurrency=1)) as pool, BlockingPortal() as portal:
        shared.update(f=lambda: pool.submit(add(1, 2)), g=lambda: portal.call(pool.run, add(1, 2)))
        with pytest.raises(WrongThreadError):
            await pool.run(call_shared_in_thread("f"))
        assert await pool.run(call_shared_in_thread("g"), timeout=10) == 3


@pytest.mark.slow
async def test_workers_are_reused_and_bounded_and_a_death_fails_one_task():
    async with open_pool() as pool:
        dying = pool.submit(in_process("die"))
        group = pool.submit_group([in_process("pid")] * (count_cores() + 9))
        assert (pool.statistics().running, pool.statistics().waiting) == (count_cores(), 10)
        pids = set(await group.result())
        with pytest.raises(TaskError, match="died with code 7"):
            await dying.result()
        with pytest.raises(TaskError, match="1 and 2"):
            await pool.run(in_process("odd"))
        assert len(pids) <= count_cores()
        doomed = pool.submit(in_process("spin"))
        pid = await anext(doomed.progress())
        doomed.cancel()
        with pytest.raises(TaskCancelledError):
            await doomed.result()
        assert not alive(pid)
    assert not any(map(alive, pids))


@on_asyncio
@pytest.mark.slow
async def test_a_process_is_killed_at_its_time_limit_and_a_killed_one_is_replaced():
    async with open_pool() as pool:
        pid = await pool.run(in_process("pid"))
        with pytest.raises(TimeoutError):
            await pool.run(in_process("spin"), timeout=0.1)
        assert not alive(pid)
        handle = pool.submit(in_process("spin"))
        os.kill(await anext(handle.progress()), signal.SIGKILL)
        with pytest.raises(TaskError, match="-9"):
            await handle.result()


async def test_an_async_task_runs_on_a_thread_executor():
    with ThreadPoolExecutor(1) as executor:
        async with open_pool() as pool:
            assert await pool.run(on_loop("append", []), executor=executor) == [1]


@on_asyncio
async def test_a_task_on_a_process_executor_is_signalled(tmp_path):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        async with open_pool(Limits(max_concurrency=1)) as pool:
            handle = pool.submit(in_thread("spin", tmp_path / "began"), executor=executor)
            while not (tmp_path / "began").exists():  # noqa: ASYNC110  Nothing else crosses.
                await anyio.sleep(0.01)
            handle.cancel()
            assert await pool.run(on_loop("pid"), executor=executor) != os.getpid()


SCRIPT = """
import anyio, dataclasses
from runtime import open_pool, task

@dataclasses.dataclass
class Box:
    n: int

@task(runs_in="process")
def double(box: Box) -> Box:
    return Box(box.n * 2)

async def main():
    async with open_pool() as pool:
        print(await pool.run(double(Box(2))) == Box(4))

"""


@pytest.mark.parametrize(
    ("start", "said"),
    [
        ("if __name__ == '__main__': anyio.run(main)", "True"),
        ("anyio.run(main)", "Put its start under"),
    ],
)
@pytest.mark.slow
def test_a_script_runs_its_own_tasks_in_processes_if_it_has_a_guard(tmp_path, start, said):
    (script := tmp_path / "script.py").write_text(SCRIPT + start)
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=30)
    assert said in (run.stdout or run.stderr)
