"""Real worker processes on one database, and the records of what they saw."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from tests.simulation.checker import check
from tests.simulation.records import Records

PATIENCE = 60
_ROOT = Path(__file__).parents[2]


class Worker:
    def __init__(self, url, loop, log):
        self._log = log
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.processes.worker", url, loop],
                cwd=_ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        self.told = defaultdict(list)
        self._gone = False
        self._news = threading.Condition()
        self._orders = count()
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def _listen(self):
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                kind, value = pickle.load(self._process.stdout)
                with self._news:
                    self.told[kind].append(value)
                    self._news.notify_all()
        with self._news:
            self._gone = True
            self._news.notify_all()

    def _wait(self, what, has_happened):
        with self._news:
            self._news.wait_for(lambda: has_happened() or self._gone, PATIENCE)
            assert has_happened(), f"No {what}. The worker's log ends:\n{self.log[-3000:]}"

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, kind, value=None):
        self._wait(f"{kind} {value}", lambda: value in self.told[kind])

    def wait_for_more(self, kind, more=1):
        self.wait_for_count(kind, len(self.told[kind]) + more)

    def wait_for_count(self, kind, wanted):
        self._wait(f"more {kind}", lambda: len(self.told[kind]) >= wanted)

    def begin(self, name, *arguments):
        """Give an order. Return a function that waits for its result."""
        number = next(self._orders)
        self._process.stdin.write(pickle.dumps((number, name, arguments)))
        self._process.stdin.flush()

        def result():
            self._wait(f"end of {name}{arguments}", lambda: self.told[number])
            return self.told[number][0]

        return result

    def do(self, name, *arguments):
        return self.begin(name, *arguments)()

    def hold(self, name):
        """Open a turn whose model waits to be released."""
        result = self.begin("ask", name, "held")
        self.wait_for("holding", name)
        return result

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)
        self.wait_until_paused()

    def wait_until_paused(self):
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        """Return the exit status."""
        self._process.stdin.close()
        return self._process.wait(PATIENCE)

    def kill(self):
        self._process.kill()
        self._listener.join()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.stdout.close()


@contextmanager
def workers_on(url, folder):
    """Four processes that start at once, on both event loops."""
    with ExitStack() as stack:
        workers = []
        for number, loop in enumerate(["asyncio", "trio"] * 2):
            workers.append(Worker(url, loop, folder / f"worker-{number}.log"))
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.wait_for("ready")
        yield workers


def checked_histories(workers, living, names):
    """Read the sessions, and have the simulation's checker judge them by all that was told."""
    histories = living[0].do("histories", names)
    ids = {history[0].id.partition("-")[0] for history in histories.values()}
    records = Records(histories=histories)
    for worker in workers:
        records.prompts += [each for each in worker.told["prompt"] if each.session_id in ids]
        records.acks += worker.told["ack"]
    records.leftovers += [f"{n} turns are open." for each in living if (n := each.do("open_turns"))]
    assert records.prompts
    assert check(records) == []
    return histories
