"""Real processes, real signals and the real clock, on each kind of storage.

The time goes in waiting for heartbeats, so the kinds run side by side. Each has a thread, which
takes four workers through the trials in order. A test only collects the verdict of one trial.
"""

import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests import databases
from tests.processes.cluster import checked_histories, workers_on
from tests.simulation.records import word

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

OUTAGE = 30
KINDS = ["sqlite", *databases.KINDS]


class Site:
    def __init__(self, stack, kind, folder):
        self._file = folder / "chats.db"
        self.server = None if kind == "sqlite" else stack.enter_context(databases.running(kind))
        url = self.server.new_database() if self.server else f"sqlite:///{self._file}"
        self.workers = stack.enter_context(workers_on(url, folder))

    @contextmanager
    def no_sqlite_writer(self):
        if self.server:
            yield
            return
        with closing(sqlite3.connect(self._file, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


def states(history):
    return [(message.role, message.status) for message in history]


ANSWERED = [("user", "completed"), ("assistant", "completed")]


def share_one_session(site):
    workers = site.workers
    results = [worker.begin("converse", "shared", 10) for worker in workers]
    assert [result() for result in results] == [[None] * 10] * 4
    assert not any(worker.told["refused"] for worker in workers)

    history = checked_histories(workers, workers, ["shared"])["shared"]
    assert states(history) == ANSWERED * 40
    texts = [message.text for message in history]
    prompts = [
        [message.text for message in seen.prompt.messages]
        for worker in workers
        for seen in worker.told["prompt"]
    ]
    assert sorted(prompts, key=len) == [texts[:end] for end in range(1, 80, 2)]


def answer_a_burst(site):
    pair, results = site.workers[:2], []
    burst = [word("burst", f"m{number}") for number in range(5)]
    for text in burst:
        quiet = 0.01 if text == burst[-1] else 60  # However slow the machine is, the burst is one.
        pair.reverse()
        results += [worker.begin("deliver", "burst", text, quiet) for worker in pair]
        for worker in pair:
            worker.wait_for("accepted", text)
    replies = [result() for result in results]
    assert {reply[:2] for reply in replies} == {(replies[0][0], 5)}
    assert sorted(is_repeat for *_, is_repeat in replies) == [False] + [True] * 9
    asked = [seen.prompt.messages[-1].text for worker in pair for seen in worker.told["prompt"]]
    assert [text for text in asked if burst[0] in text] == ["\n\n".join(burst)]


def sit_out_an_outage(site):
    workers = site.workers
    names = [f"long-{number}" for number in range(4)]
    results = [worker.hold(name) for worker, name in zip(workers, names, strict=True)]
    for worker in workers:
        worker.wait_for("judged")

    site.server.stop()
    time.sleep(OUTAGE)
    site.server.start()
    # Two looks each, so that whatever the first found has been committed.
    looks = [len(worker.told["judged"]) for worker in workers]
    for worker, before in zip(workers, looks, strict=True):
        worker.wait_for_count("judged", before + 2)

    for worker, name in zip(workers, names, strict=True):
        worker.do("release", name)
    assert [result() for result in results] == [None] * 4
    assert not any(worker.told["refused"] for worker in workers)
    for history in checked_histories(workers, workers, names).values():
        assert states(history) == ANSWERED


def ask_until_refused(worker):
    # Its other callers may all be queued, with nothing to write.
    result = worker.begin("ask", "delayed")
    worker.wait_for_more("refused")
    return result


def suffer_faults(site):
    survivor, killed, paused, frozen = workers = site.workers
    living = [survivor, paused, frozen]
    busy, lost = ["busy-0", "busy-1", "busy-2"], ["killed", "paused"]
    loads = {
        worker: [worker.begin("load", names) for names in (busy, busy[::-1])] for worker in workers
    }
    killed.hold("killed")
    results = {"paused": paused.hold("paused"), "frozen": frozen.hold("frozen")}
    for worker in workers:
        worker.wait_for_more("answered", 3)

    frozen.begin("release_and_freeze", "frozen")
    frozen.wait_until_paused()
    if site.server:
        lost.append("frozen")
    else:
        # Nobody can take SQLite's lock from it, so nobody can give it up either.
        delayed = ask_until_refused(survivor)
        assert "is locked" in survivor.told["refused"][-1]
        frozen.resume()
        assert results.pop("frozen")() is None
    killed.kill()
    with site.no_sqlite_writer():
        paused.pause()

    followers = [survivor.begin("ask", name) for name in lost]
    assert [result() for result in followers] == [None] * len(lost)
    paused.begin("release", "paused")
    paused.resume()
    frozen.resume()
    assert {result() for result in results.values()} == {"ClosedError"}

    if site.server:
        survivor.wait_for_more("answered", 3)
        site.server.stop()
        delayed = ask_until_refused(survivor)
        site.server.start()
    assert delayed() is None
    for worker in living:
        worker.wait_for_more("answered", 3)
    for worker in living:
        worker.do("stop_load")
        for result in loads[worker]:
            result()

    names = [*busy, "delayed", "killed", "paused", "frozen"]
    assert [paused.do("ask", name) for name in names] == [None] * len(names)
    histories = checked_histories(workers, living, names)
    for name in lost:
        assert states(histories[name]) == [("user", "interrupted"), *ANSWERED * 2]
    assert [worker.close() for worker in living] == [0] * 3
    assert [worker.log for worker in living if "Traceback" in worker.log] == []


@pytest.fixture(scope="module")
def verdict(request, tmp_path_factory):
    """Starts the trials of every kind that was selected. Gives a function that waits for one."""
    tests = [each for each in request.session.items if each.module is request.module]
    futures = {}
    with ExitStack() as stack:
        for kind in {test.callspec.params["kind"] for test in tests}:
            own = stack.enter_context(ExitStack())
            thread = ThreadPoolExecutor(1)
            stack.callback(thread.shutdown, cancel_futures=True)
            site = thread.submit(Site, own, kind, tmp_path_factory.mktemp(kind))
            for trial in (share_one_session, answer_a_burst, sit_out_an_outage, suffer_faults):
                if (kind, trial) != ("sqlite", sit_out_an_outage):
                    futures[kind, trial] = thread.submit(lambda t=trial, s=site: t(s.result()))

        def wait(kind, trial):
            try:
                futures[kind, trial].result()
            except databases.MissingServerError as error:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

        yield wait


@pytest.mark.parametrize("kind", KINDS)
def test_four_processes_share_a_session_and_each_prompt_has_all_before_it(verdict, kind):
    verdict(kind, share_one_session)


@pytest.mark.parametrize("kind", KINDS)
def test_a_burst_delivered_twice_to_two_processes_gets_one_answer(verdict, kind):
    verdict(kind, answer_a_burst)


@pytest.mark.parametrize("kind", databases.KINDS)
def test_an_outage_of_30_s_does_not_make_processes_interrupt_each_other(verdict, kind):
    verdict(kind, sit_out_an_outage)


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_two_pauses_and_a_restart_under_load_break_no_promise(verdict, kind):
    verdict(kind, suffer_faults)
