"""What model calls have cost: the counts that a process makes, and the charges they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from enum import StrEnum
from typing import NamedTuple

from runtime.values.limits import Quota
from runtime.values.messages import NO_USAGE, Usage

# Stands for the user in a tenant's total, and in a count that names nobody.
NO_USER = ""


class Purpose(StrEnum):
    """Why a model was called."""

    TURN = "turn"
    SUMMARY = "summary"
    EMBEDDING = "embedding"
    COMPLETE = "complete"
    TASK = "task"


@dataclass(frozen=True, slots=True)
class Charge:
    """What some of a tenant's model calls have used. A field that `by` did not name is None.

    Attributes:
        tenant: Whose calls they were.
        user: With `by=["user"]`, None stands for the users who have been erased.
        day: The UTC day on which the calls ended.
        model: The model's name.
        purpose: "turn", "summary", "embedding", "complete" or "task".
        calls: The attempts, including those that failed or were cancelled.
        usage: Their tokens.
        estimated: The part of `usage` that no server reported.
    """

    tenant: str
    user: str | None = None
    day: date | None = None
    model: str | None = None
    purpose: str | None = None
    calls: int = 0
    usage: Usage = NO_USAGE
    estimated: Usage = NO_USAGE


@dataclass(frozen=True, slots=True)
class QuotaStatus:
    """How many tokens count toward `quota` now, and when that falls back to 0."""

    quota: Quota
    used: int
    renews_at: datetime


class Payer(NamedTuple):
    """Whom a model call is charged to.

    `since` is when the user asked for the work. Erasing the user after that takes their name off
    the call's count, however late it is stored.
    """

    tenant: str
    user: str
    purpose: Purpose
    since: int


class ChargeKey(NamedTuple):
    tenant: str
    user: str
    # In ISO form, which sorts by time.
    day: str
    model: str
    purpose: str


class Figures(NamedTuple):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    estimated_input: int = 0
    estimated_output: int = 0

    def plus(self, other: "Figures") -> "Figures":
        return Figures._make(map(int.__add__, self, other))


class Count(NamedTuple):
    """Calls that are not in the charges yet. `since` is the earliest of their payers'."""

    key: ChargeKey
    since: int
    figures: Figures


class CountBatch(NamedTuple):
    """A process sends a batch only once the one before is stored, and again until it hears so.

    So storage adds each exactly once by remembering the last number that it had from the process.
    """

    process: int
    number: int
    counts: Sequence[Count]
