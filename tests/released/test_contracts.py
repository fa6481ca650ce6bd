from pathlib import Path

import pytest

from tests.released import contracts

RECORDED = set((Path(__file__).with_name("v1") / "contracts.txt").read_text("utf-8").splitlines())


@pytest.fixture(scope="module")
def current():
    names = [each.removesuffix(" is exported") for each in RECORDED if each.endswith(" exported")]
    return contracts.current(names)


def test_defaults_calling_styles_and_reachable_types_stay_as_released(current):
    # What was required may become optional.
    assert sorted(each for each in RECORDED - current if not each.endswith(" is required")) == []


def test_no_released_call_or_command_needs_a_new_argument(current):
    released = {each.partition(" is used with ")[0] for each in RECORDED}
    required = (each for each in current - RECORDED if each.endswith(" is required"))
    assert sorted(each for each in required if each.rpartition("(")[0] in released) == []
