from datetime import UTC, datetime

import pytest

from runtime import InvalidInputError, RestartPolicy
from runtime.actors.restart import RestartBackoff
from runtime.actors.schedules import Cron, Interval, Once


def at(text):
    return datetime.fromisoformat(f"2026-{text}Z").timestamp()


def ticks(expression, start, count):
    cron, due, found = Cron(expression, "Europe/Berlin"), at(start), []
    for _ in range(count):
        due = cron.next_due(due, due)
        found.append(f"{datetime.fromtimestamp(due, UTC):%dT%H:%M}")
    return found


def test_a_time_that_spring_skips_runs_when_the_gap_ends():
    assert ticks("30 2 * * *", "03-28T00:00", 3) == ["28T01:30", "29T01:00", "30T00:30"]


def test_a_time_that_autumn_repeats_runs_once():
    assert ticks("30 2 * * *", "10-25T00:00", 2) == ["25T00:30", "26T01:30"]
    assert ticks("30 2 * * *", "10-25T01:10", 1) == ["26T01:30"]


def test_an_hourly_schedule_runs_in_both_repeated_hours():
    assert ticks("30 * * * *", "10-25T00:00", 3) == ["25T00:30", "25T01:30", "25T02:30"]


def test_a_clock_set_back_repeats_no_tick_unless_it_was_far_off():
    cron, last = Cron("0 * * * *", "UTC"), at("06-10T12:00")
    assert cron.next_due(last, at("06-10T11:50")) == at("06-10T13:00")
    assert cron.next_due(last, at("06-01T11:50")) == at("06-01T12:00")


def test_an_interval_keeps_its_beat_and_skips_what_it_missed():
    assert [Interval(10).next_due(100, now) for now in (99.9, 103, 135)] == [110, 110, 140]


def test_backoff_doubles_to_its_cap_and_a_long_life_resets_it():
    backoff = RestartBackoff(RestartPolicy(max_restarts=3, backoff=1, max_backoff=3))
    assert [backoff.after_crash(lived) for lived in (0, 0, 0, 60, 0, 0, 0)] == [
        *(1, 2, 3),
        *(1, 2, 3),
        None,
    ]


@pytest.mark.parametrize(
    ("schedule", "args"),
    [
        (Once, [-1]),
        (Once, ["1"]),
        (Interval, [0]),
        (Interval, [float("nan")]),
        (Cron, ["* * * * * *", "UTC"]),
        (Cron, ["61 * * * *", "UTC"]),
        (Cron, ["0 0 30 2 *", "UTC"]),
        (Cron, ["* * * * *", "Mars/Olympus"]),
        (Cron, ["* * * * *", None]),
    ],
)
def test_a_bad_schedule_is_refused(schedule, args):
    with pytest.raises(InvalidInputError):
        schedule(*args)
