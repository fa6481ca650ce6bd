from datetime import UTC, datetime

import pytest

from runtime.values.records import to_stamp


@pytest.fixture
def set_clock(monkeypatch):
    """Hold the calendar still, at noon on 15 January 2027 until it is set."""

    def set_to(*when):
        stamp = to_stamp(datetime(*when, tzinfo=UTC))
        for module in ("meter", "quotas"):
            monkeypatch.setattr(f"runtime.metering.{module}.now", lambda: stamp)

    set_to(2027, 1, 15, 12)
    return set_to
