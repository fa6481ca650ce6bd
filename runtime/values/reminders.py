"""Reminders: stored timers that belong to a session, and fire once."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from runtime.values.keys import SessionKey

# A session's reminders are in its row, which every commit reads and writes.
MAX_REMINDERS = 32
MAX_DATA_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Reminder:
    """What `Session.remind` stored. An actor gets it as a message when it is due."""

    key: SessionKey
    """The session that it is about."""
    name: str
    """Its name, which is unique in that session."""
    due: datetime
    """When it fires, in UTC. After a failure, that is the time of the next attempt."""
    data: Any = None
    """The JSON value that it was given."""
    queue: str = "default"
    """It goes to an actor that has called `ActorRef.take_reminders` with this name."""
    failures: int = 0
    """How often an actor has raised an exception for it."""


class ReminderRecord(NamedTuple):
    due: int
    name: str
    queue: str
    # JSON text.
    data: str
    failures: int = 0


# A session's reminders, the earliest first.
Reminders = tuple[ReminderRecord, ...]


def earliest_by_queue(reminders: Iterable[ReminderRecord]) -> dict[str, int]:
    """A session's entries in storage's index: for each queue, when it is next due."""
    return {each.queue: each.due for each in sorted(reminders, reverse=True)}


def dump_reminders(reminders: Reminders) -> str:
    named = [each._asdict() for each in reminders]
    return json.dumps(named, ensure_ascii=False, separators=(",", ":"))


def load_reminders(text: str) -> Reminders:
    return tuple(ReminderRecord(**each) for each in json.loads(text))
