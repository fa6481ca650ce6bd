"""Turn what a caller passes into a stored reminder, and a stored one into what callers see."""

import json
from datetime import UTC, datetime, timedelta

from runtime.errors import InvalidInputError
from runtime.validation import check_time, encode_json
from runtime.values.keys import SessionKey, check_part
from runtime.values.records import now, to_datetime, to_stamp
from runtime.values.reminders import MAX_DATA_BYTES, Reminder, ReminderRecord

# Redis keeps a time as a double, which is exact to the microsecond only until 2255.
_TOO_LATE = to_stamp(datetime(2200, 1, 1, tzinfo=UTC))


def parse_reminder(
    name: str, when: timedelta | datetime, data: object, queue: str
) -> ReminderRecord:
    if isinstance(when, timedelta):
        due = now() + when // timedelta(microseconds=1)
    elif isinstance(when, datetime):
        due = to_stamp(check_time("when", when))
    else:
        raise InvalidInputError(
            f"when must be a timedelta or a datetime, not {type(when).__name__}."
        )
    if not 0 <= due < _TOO_LATE:
        raise InvalidInputError("when must fall in the years 1970 to 2199.")
    try:
        text = encode_json("data", data, MAX_DATA_BYTES, allow_nan=False, separators=(",", ":"))
    except InvalidInputError:
        raise InvalidInputError(
            f"data must be a JSON value of at most {MAX_DATA_BYTES} bytes."
        ) from None
    return ReminderRecord(due, check_part("name", name), check_part("queue", queue), text)


def to_reminder(key: SessionKey, record: ReminderRecord) -> Reminder:
    due, data = to_datetime(record.due), json.loads(record.data)
    return Reminder(key, record.name, due, data, record.queue, record.failures)
