"""Tasks on a real Dask cluster, whose worker is another process."""

import os
import pickle
import time
from concurrent.futures import Executor, Future
from pathlib import Path

import anyio
import pytest
from distributed import Client, LocalCluster

from runtime import (
    Limits,
    LlmCall,
    OpenAIChat,
    Prompt,
    PromptMessage,
    Role,
    TaskCancelledError,
    current_task,
    llm_task,
    open_pool,
    task,
)
from runtime.testing import HttpError, ScriptedServer

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def dask(client):
    return client.get_executor(pure=False)


@task
def divide(a: int, b: int) -> tuple[float, int]:
    return a / b, os.getpid()


@task
def work_until(started: Path, release: Path) -> None:
    started.touch()
    while not release.exists():
        time.sleep(0.01)


@task
def work_past_the_signal(started: Path, signalled: Path, release: Path) -> None:
    started.touch()
    while not release.exists():
        if current_task().cancelled:
            signalled.touch()
        time.sleep(0.01)


async def until(condition):
    while not await anyio.to_thread.run_sync(condition):  # noqa: ASYNC110
        await anyio.sleep(0.01)


async def test_a_result_and_an_exception_come_back_from_the_worker(dask):
    async with open_pool() as pool:
        with pytest.raises(ZeroDivisionError) as raised:
            await pool.run(divide(1, 0), executor=dask)
        quotient, worker = await pool.run(divide(1, 2), executor=dask)
    assert "in divide" in raised.value.__notes__[0]
    assert quotient == 0.5
    assert worker != os.getpid()


async def test_a_model_call_is_made_on_the_cluster_and_retried_by_the_pool(dask):
    async with ScriptedServer([HttpError(503), "Paris."]) as server, open_pool() as pool:
        model = OpenAIChat("scripted", base_url=server.base_url, api_key="none")
        call = LlmCall("quiz", model.render(Prompt((PromptMessage(Role.USER, "Capital?"),))))
        completion = await pool.run(llm_task(model, call), executor=dask)
    assert completion.message.text == "Paris."
    assert len(server.prompts) == 2


async def test_cancelling_answers_at_once_and_a_task_that_has_not_begun_never_does(
    client, dask, tmp_path
):
    first, second, release = (tmp_path / name for name in ("first", "second", "release"))

    def at_the_worker():
        return sum(client.run(lambda dask_worker: len(dask_worker.state.ready)).values())

    async with open_pool() as pool:
        running = pool.submit(work_until(first, release), executor=dask)
        try:
            await until(first.exists)
            queued = pool.submit(work_until(second, release), executor=dask)
            await until(at_the_worker)
            for handle in (queued, running):
                handle.cancel()
                with pytest.raises(TaskCancelledError):
                    await handle.result()
            await until(lambda: not at_the_worker())
        finally:
            release.touch()
        await pool.run(divide(1, 1), executor=dask)
    assert not second.exists()


async def test_a_running_task_is_signalled_and_holds_its_slot_until_it_returns(dask, tmp_path):
    started, signalled, release = (tmp_path / name for name in ("started", "signalled", "release"))
    async with open_pool(Limits(max_concurrency=1)) as pool:
        running = pool.submit(work_past_the_signal(started, signalled, release), executor=dask)
        following = pool.submit(divide(1, 1))
        try:
            await until(started.exists)
            running.cancel()
            with pytest.raises(TaskCancelledError):
                await running.result()
            with anyio.fail_after(10):
                await until(signalled.exists)
            assert following.status == "waiting"
        finally:
            release.touch()
        await following.result()


async def test_a_withdrawn_task_does_not_run_though_the_worker_hears_too_late(tmp_path):
    class Late(Executor):
        def submit(self, *call):
            self.call = pickle.dumps(call)
            submitted.set()
            return Future()

    executor, submitted, started = Late(), anyio.Event(), tmp_path / "started"
    async with open_pool() as pool:
        handle = pool.submit(work_until(started, tmp_path), executor=executor)
        await submitted.wait()
        handle.cancel()
    function, *arguments = pickle.loads(executor.call)
    function(*arguments)
    assert not started.exists()
