from contextlib import ExitStack, nullcontext
from functools import cache

import pytest

from runtime.bench import run
from runtime.bench.scripted import scripted_process


@pytest.fixture(scope="package")
def started():
    with ExitStack() as stack:
        yield cache(lambda script: stack.enter_context(scripted_process(script)))


@pytest.fixture(autouse=True)
def share_scripted_models(started, monkeypatch):
    """Starting a process is most of a tiny run."""
    monkeypatch.setattr(run, "scripted_process", lambda script: nullcontext(started(script)))
