"""Fixtures that run real processes of the release and of this tree.

    def test_something(database, released_process, new_process):
        old, new = released_process(database), new_process(database)
        assert old.send("chat", "Hi") == [1, "Re: Hi"]

The methods are the orders of `worker.Worker`. Pass `module=` to run another worker.
"""

import json
import os
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.released import release


class Process:
    """Calling a method gives the worker that order, and waits for its result.

    An error of the runtime is raised as a `RuntimeError` that begins with its class's name.
    The worker's stderr is the test's, so pytest shows it on a failure.
    """

    def __init__(self, popen):
        self._popen = popen

    def __getattr__(self, order):
        return partial(self._order, order)

    def _order(self, *words):
        print(json.dumps(words), file=self._popen.stdin, flush=True)
        return self.read_answer()

    def read_answer(self):
        line = self._popen.stdout.readline()
        assert line, f"The process ended with status {self._popen.wait()}."
        answer = json.loads(line)
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def close(self):
        """Close its runtime in order, and return the exit status."""
        self._popen.stdin.close()
        return self._popen.wait(60)

    def kill(self):
        self._popen.kill()
        self._popen.wait()
        self._popen.stdout.close()
        with suppress(BrokenPipeError):
            self._popen.stdin.close()


def _start(stack, library, url, module="tests.released.worker"):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = Process(subprocess.Popen(**release.python(library, module, url), **pipes))
    stack.callback(process.kill)
    assert Path(process.read_answer()).parents[1].samefile(library)
    return process


@pytest.fixture(scope="session")
def released_library(tmp_path_factory):
    """A folder that holds the released package `runtime`."""
    try:
        return release.extract(tmp_path_factory.mktemp("released"))
    except release.MissingHistoryError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture
def released_process(released_library):
    """Starts a process of the release on a storage URL, and waits until its runtime is open."""
    with ExitStack() as stack:
        yield partial(_start, stack, released_library)


@pytest.fixture
def new_process():
    """The same, with this tree's library."""
    with ExitStack() as stack:
        yield partial(_start, stack, release.ROOT)
