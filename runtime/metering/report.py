"""Add stored charges up, by the fields that a caller names."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import date
from operator import itemgetter
from typing import NamedTuple

from runtime.errors import InvalidInputError
from runtime.storage.charges import ChargePage, ChargeRange, charge_key
from runtime.values.charges import NO_USER, Charge, ChargeKey, Figures
from runtime.values.keys import check_part
from runtime.values.messages import Usage

GROUPINGS = ChargeKey._fields[1:]

ReadPage = Callable[[ChargeRange], Awaitable[ChargePage]]


class ChargeQuery(NamedTuple):
    owner: tuple[str, ...]
    since: str
    until: str
    by: tuple[str, ...]

    @classmethod
    def parse(
        cls,
        tenant: str | None,
        user: str | None,
        since: date | None,
        until: date | None,
        by: Sequence[str],
    ) -> "ChargeQuery":
        if tenant is None and user is not None:
            raise InvalidInputError("user needs tenant, since each tenant names its own users.")
        named = ("tenant", tenant), ("user", user)
        owner = tuple(check_part(name, part) for name, part in named if part is not None)
        for name, day in (("since", since), ("until", until)):
            # A datetime is a date too, but its time and its zone would be dropped in silence.
            if day is not None and type(day) is not date:
                raise InvalidInputError(f"{name} must be a date, not {type(day).__name__}.")
        first, last = since or date.min, until or date.max
        if first > last:
            raise InvalidInputError(f"since ({first}) is later than until ({last}).")
        if not isinstance(by, list | tuple) or any(name not in GROUPINGS for name in by):
            raise InvalidInputError(
                f"by must be a list of any of {', '.join(GROUPINGS)}, not {by!r:.60}."
            )
        return cls(owner, first.isoformat(), last.isoformat(), tuple(dict.fromkeys(by)))


async def report(read: ReadPage, query: ChargeQuery) -> list[Charge]:
    """Return the rows in order of tenant, and then of the fields in `by`."""
    is_of_one_user = len(query.owner) == 2
    groups = await _add_up(read, query, named=is_of_one_user)
    if "user" in query.by and not is_of_one_user:
        # The totals were read first, so calls that end meanwhile cannot pass for erased users'.
        named = await _add_up(read, query, named=True)
        for key, figures in named.items():
            if total := groups.get(whole := key._replace(user=NO_USER)):
                groups[whole] = Figures(
                    *(max(a - b, 0) for a, b in zip(total, figures, strict=True))
                )
        groups = {key: rest for key, rest in groups.items() if any(rest)} | named
    order = itemgetter(0, *map(ChargeKey._fields.index, query.by))
    return [_to_charge(key, groups[key], query.by) for key in sorted(groups, key=order)]


async def _add_up(read: ReadPage, query: ChargeQuery, *, named: bool) -> dict[ChargeKey, Figures]:
    blanks = {name: "" for name in GROUPINGS if name not in query.by}
    groups: dict[ChargeKey, Figures] = {}
    wanted: ChargeRange | None
    wanted = ChargeRange.of(query.owner, named=named, since=query.since, until=query.until)
    while wanted is not None:
        rows, wanted = await read(wanted)
        for path, figures in rows:
            key = charge_key(path)._replace(**blanks)
            groups[key] = groups[key].plus(figures) if key in groups else figures
    return groups


def _to_charge(key: ChargeKey, figures: Figures, by: Sequence[str]) -> Charge:
    return Charge(
        key.tenant,
        key.user or None,
        date.fromisoformat(key.day) if key.day else None,
        key.model if "model" in by else None,
        key.purpose or None,
        figures.calls,
        Usage(figures.input_tokens, figures.output_tokens, figures.cached_tokens),
        Usage(figures.estimated_input, figures.estimated_output),
    )
