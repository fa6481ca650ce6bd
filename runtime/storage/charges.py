"""How charges are laid out, and the rules for adding to them. Every storage follows these.

Charges are rows of figures, sorted by path. Each count is added to two rows:

    t / tenant / day / model / purpose            the tenant's total
    u / tenant / user / day / model / purpose     the user's part of it

So a tenant's bill and its quota read a few rows however many users it has, and erasing a user
deletes a range that no total is in. What a total has beyond its named parts belongs to nobody.

An erasure leaves a digest of the name, with its time, for a day. A count that arrives later for
work that was asked for earlier goes to the total alone, or nowhere if the tenant was erased.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from runtime.values.charges import NO_USER, ChargeKey, Count, Figures
from runtime.values.embeddings import digest

SEPARATOR = "\x1f"
_PAST_SEPARATOR = "\x20"
# In microseconds: how long an erasure is remembered, and the number of a process's last batch.
ERASURE_LIFE = 86_400 * 10**6
LAST_BATCH_LIFE = 30 * ERASURE_LIFE
# The most rows that one request reads, deletes or restores.
CHARGES_PER_PAGE = 1000

ChargeRow = tuple[str, Figures]


def charge_path(key: ChargeKey) -> str:
    return total_path(key) if key.user == NO_USER else SEPARATOR.join(("u", *key))


def total_path(key: ChargeKey) -> str:
    return SEPARATOR.join(("t", key.tenant, key.day, key.model, key.purpose))


def charge_key(path: str) -> ChargeKey:
    level, tenant, *rest = path.split(SEPARATOR)
    return ChargeKey(tenant, NO_USER, *rest) if level == "t" else ChargeKey(tenant, *rest)


def day_of(path: str) -> str:
    return path.rsplit(SEPARATOR, 3)[1]


class ChargeRange(NamedTuple):
    """The rows from the path `low` to just before `high`, of the days `since` to `until`."""

    low: str
    high: str
    since: str = "0"
    until: str = "A"

    @classmethod
    def of(
        cls, owner: tuple[str, ...], *, named: bool, since: str = "0", until: str = "A"
    ) -> "ChargeRange":
        """The totals, or the named rows, of everyone, a tenant or a tenant's user."""
        prefix = SEPARATOR.join(("u" if named else "t", *owner))
        if len(owner) == 1 + named:  # The day comes next in the path, so the range can be exact.
            low, prefix = prefix + SEPARATOR + since, prefix + SEPARATOR + until
            return cls(low, prefix + _PAST_SEPARATOR, since, until)
        return cls(prefix + SEPARATOR, prefix + _PAST_SEPARATOR, since, until)

    def after(self, path: str) -> "ChargeRange":
        return self._replace(low=path + SEPARATOR)

    def has_day_of(self, path: str) -> bool:
        return self.since <= day_of(path) <= self.until


class ChargePage(NamedTuple):
    rows: list[ChargeRow]
    # What is left to read, if anything may be.
    rest: ChargeRange | None


class Spent(NamedTuple):
    """The tokens in a range, and the last of the asking process's batches that they include."""

    tokens: int
    last_batch: int


def erased_ranges(owner: tuple[str, ...]) -> list[ChargeRange]:
    """Erasing a user leaves the totals. Erasing a tenant leaves nothing."""
    named = ChargeRange.of(owner, named=True)
    return [named, ChargeRange.of(owner, named=False)] if len(owner) == 1 else [named]


def erasure_digest(owner: tuple[str, ...]) -> int:
    return digest(SEPARATOR.join(owner))


def to_additions(counts: Iterable[Count], erasures: Mapping[int, int]) -> dict[str, Figures]:
    """What to add to each path. `erasures` has the time of each, by its digest."""
    additions: dict[str, Figures] = {}
    for key, since, figures in counts:
        if erasures and since <= erasures.get(erasure_digest(key[:1]), -1):
            continue
        paths = [total_path(key)]
        is_erased = erasures and since <= erasures.get(erasure_digest(key[:2]), -1)
        if key.user != NO_USER and not is_erased:
            paths.append(charge_path(key))
        for path in paths:
            additions[path] = additions[path].plus(figures) if path in additions else figures
    return additions
