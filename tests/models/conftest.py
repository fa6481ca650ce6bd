from functools import partial

import pytest

from runtime import open_runtime


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.slow)], ids=["loop", "worker"])
def _in_a_worker_too(request, monkeypatch):
    """Repeat a test, with `call_workers=1` for each runtime that its module opens."""
    opener = partial(open_runtime, call_workers=request.param)
    monkeypatch.setattr(request.module, "open_runtime", opener)
