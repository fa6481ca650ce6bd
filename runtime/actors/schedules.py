"""When ticks are due. Times are seconds, and are always passed in.

`next_due(last, now)` takes the time at which the last tick was due, or the timer was set.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from runtime.errors import InvalidInputError
from runtime.values.keys import check_part

# A clock that goes back further than this was wrong before, so its ticks are not waited out.
_CORRECTION = 3 * 3600


def check_seconds(name: str, value: float, *, zero: bool) -> None:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not number or not 0 <= value < math.inf or (value == 0 and not zero):
        least = "0 or more" if zero else "more than 0"
        raise InvalidInputError(f"{name} must be a finite number, {least}, not {value!r}.")


@dataclass(frozen=True, slots=True)
class Once:
    seconds: float

    def __post_init__(self) -> None:
        check_seconds("seconds", self.seconds, zero=True)

    def next_due(self, last: float, now: float) -> float:
        return last + self.seconds


@dataclass(frozen=True, slots=True)
class Interval:
    seconds: float

    def __post_init__(self) -> None:
        check_seconds("seconds", self.seconds, zero=False)

    def next_due(self, last: float, now: float) -> float:
        """The next beat that is still ahead: no drift, and no catching up."""
        missed = max(0.0, now - last) // self.seconds
        return last + (missed + 1) * self.seconds


@dataclass(frozen=True, slots=True)
class Aligned:
    """An interval that falls on the same Unix times in every process."""

    seconds: float

    def next_due(self, last: float, now: float) -> float:
        after = max(last, now)
        beat = after // self.seconds + 1
        # Rounding can put a beat's own time just before that beat.
        return (beat if beat * self.seconds > after else beat + 1) * self.seconds

    def latest(self, due: float, now: float) -> float:
        """The last tick from `due` to `now`."""
        return max(due, now // self.seconds * self.seconds)


class Cron:
    def __init__(self, expression: str, timezone: str | tzinfo) -> None:
        # cronsim takes a field for seconds too, but then drops its care for daylight saving.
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
        """The next match in Unix time. A clock that is set back a little repeats no tick."""
        after = last if now < last <= now + _CORRECTION else now
        matches = CronSim(self._expression, datetime.fromtimestamp(after, self._zone))
        # During a repeated hour, the first match can be in the earlier of the two.
        return next(due for match in matches if (due := match.timestamp()) > after)

    def latest(self, due: float, now: float) -> float:
        """The last tick from `due` to `now`."""
        while (following := self.next_due(due, due)) <= now:
            due = following
        return due


Schedule = Once | Interval | Aligned | Cron


@dataclass(frozen=True, slots=True)
class Named:
    schedule: Aligned | Cron
    name: str
    durable: bool


def with_name(schedule: Interval | Cron, name: str | None, durable: bool) -> Schedule | Named:
    if not isinstance(durable, bool):
        raise InvalidInputError(f"durable must be True or False, not {durable!r}.")
    if name is None:
        if durable:
            raise InvalidInputError("A durable schedule is stored by its name. Give it a `name`.")
        return schedule
    shared = Aligned(schedule.seconds) if isinstance(schedule, Interval) else schedule
    return Named(shared, check_part("name", name), durable)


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
