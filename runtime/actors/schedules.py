"""When a timer's ticks are due. Nothing here reads a clock: times are passed in, as seconds.

Each schedule has `next_due(last, now)`, where `last` is the time at which the previous tick was
due, or at which the timer was set.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from runtime.errors import InvalidInputError
from runtime.values.keys import check_part

# If the clock goes back further than this, assume that it was wrong before and continue from the
# new time. After a smaller step, wait until it has passed the last tick again.
_MAX_CLOCK_SETBACK = 3 * 3600


def check_seconds(name: str, value: float, *, zero: bool) -> None:
    """Refuse anything but a finite, positive number. `zero` says whether 0 is allowed too."""
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not number or not 0 <= value < math.inf or (value == 0 and not zero):
        least = "0 or more" if zero else "more than 0"
        raise InvalidInputError(f"{name} must be a finite number, {least}, not {value!r}.")


@dataclass(frozen=True, slots=True)
class Once:
    """A single tick, `seconds` after the timer was set."""

    seconds: float

    def __post_init__(self) -> None:
        check_seconds("seconds", self.seconds, zero=True)

    def next_due(self, last: float, now: float) -> float:
        return last + self.seconds


@dataclass(frozen=True, slots=True)
class Interval:
    """A tick every `seconds`, counted from when the timer was set."""

    seconds: float

    def __post_init__(self) -> None:
        check_seconds("seconds", self.seconds, zero=False)

    def next_due(self, last: float, now: float) -> float:
        """Return the next multiple of the interval that is ahead. Missed ticks are skipped."""
        missed = max(0.0, now - last) // self.seconds
        return last + (missed + 1) * self.seconds


@dataclass(frozen=True, slots=True)
class AlignedInterval:
    """An interval that falls on the same Unix times in every process."""

    seconds: float

    def next_due(self, last: float, now: float) -> float:
        after = max(last, now)
        count = after // self.seconds + 1
        # Rounding can put a tick's own time just before that tick, which would repeat it.
        return (count if count * self.seconds > after else count + 1) * self.seconds

    def latest(self, due: float, now: float) -> float:
        """Return the last tick from `due` to `now`, both included."""
        return max(due, now // self.seconds * self.seconds)


class Cron:
    """A tick whenever the wall clock in a time zone matches a cron expression."""

    def __init__(self, expression: str, timezone: str | tzinfo) -> None:
        # cronsim accepts a sixth field for seconds, but then ignores daylight saving.
        if not isinstance(expression, str) or len(expression.split()) != 5:
            raise InvalidInputError(
                f"A cron expression has five fields, as in '30 9 * * MON-FRI', not {expression!r}."
            )
        self._expression = expression
        self._zone = _zone(timezone)
        try:
            next(CronSim(expression, datetime(2000, 1, 1)))
        except (CronSimError, StopIteration) as error:
            fault = str(error) or "No date matches"
            raise InvalidInputError(f"{fault} in the cron expression {expression!r}.") from None

    def next_due(self, last: float, now: float) -> float:
        """Return the next match in Unix time. A clock set back a little repeats no tick."""
        after = last if now < last <= now + _MAX_CLOCK_SETBACK else now
        matches = CronSim(self._expression, datetime.fromtimestamp(after, self._zone))
        # During a repeated hour, the first match can be in the earlier of the two.
        return next(due for match in matches if (due := match.timestamp()) > after)

    def latest(self, due: float, now: float) -> float:
        """Return the last tick from `due` to `now`, both included."""
        while (following := self.next_due(due, due)) <= now:
            due = following
        return due


Schedule = Once | Interval | AlignedInterval | Cron


@dataclass(frozen=True, slots=True)
class NamedSchedule:
    """A schedule whose ticks are shared by all processes that use its name."""

    schedule: AlignedInterval | Cron
    name: str
    durable: bool


@dataclass(frozen=True, slots=True)
class ReminderQueue:
    """The stored reminders that were set with this `queue`. Each is due at its own time."""

    name: str


def with_name(
    schedule: Interval | Cron, name: str | None, durable: bool
) -> Schedule | NamedSchedule:
    """Apply the `name` and `durable` arguments of `every` and `cron` to a schedule."""
    if not isinstance(durable, bool):
        raise InvalidInputError(f"durable must be True or False, not {durable!r}.")
    if name is None:
        if durable:
            raise InvalidInputError("A durable schedule is stored by its name. Give it a `name`.")
        return schedule
    shared = AlignedInterval(schedule.seconds) if isinstance(schedule, Interval) else schedule
    return NamedSchedule(shared, check_part("name", name), durable)


def _zone(timezone: str | tzinfo) -> tzinfo:
    if isinstance(timezone, tzinfo):
        return timezone
    try:
        return UTC if timezone == "UTC" else ZoneInfo(timezone)
    except (KeyError, OSError, TypeError, ValueError):
        raise InvalidInputError(
            f"{timezone!r} is not a known time zone. Use an IANA name such as 'Europe/Berlin', "
            "and install tzdata if the system has no zone data."
        ) from None
