"""Charges in SQL. A commit only appends its counts, and `settle` adds them up afterwards.

If each commit updated its tenant's row, all processes would queue on that row. So a batch of counts
is one inserted row, which conflicts with nothing, not even with a copy of itself that an uncertain
commit still holds. Whoever settles takes the batches of all processes, and drops the copies.

All that changes the charges holds one lock, which no commit takes. That is what keeps a batch from
being added twice, and a name from being added while it is being erased.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, Table, bindparam, case, exists, func, select
from sqlalchemy.dialects import mysql, postgresql, sqlite

from runtime.storage.charges import (
    CHARGES_PER_PAGE,
    ERASURE_LIFE,
    LAST_BATCH_LIFE,
    ChargePage,
    ChargeRange,
    ChargeRow,
    Spent,
    day_of,
    erased_ranges,
    erasure_digest,
    to_additions,
)
from runtime.storage.sql.pipeline import defer
from runtime.storage.sql.schema import charges, counts, erasures, last_batches, versions
from runtime.storage.sql.statement import Statement
from runtime.values.charges import ChargeKey, Count, CountBatch, Figures

# On SQLite commits wait while we settle, so one transaction takes only this much.
_BATCHES_PER_PAGE = 250
_COUNTS_PER_PAGE = 1000

# The row of the version that brought charges is always there, and nothing else locks it.
_LOCK = select(versions).where(versions.c.version == 2).with_for_update()
_LOCK_NOW = _LOCK.with_for_update(nowait=True)
_APPEND = Statement.insert(counts)
# A batch is sent only once the one before it is stored, so it has a greater id than that one.
_OLDEST = select(counts).order_by(counts.c.id).limit(_BATCHES_PER_PAGE)
_REMOVE = counts.delete().where(counts.c.id.in_(bindparam("ids", expanding=True)))
_LAST_BATCHES = select(last_batches.c.process, last_batches.c.number).where(
    last_batches.c.process.in_(bindparam("processes", expanding=True))
)
_FORGET_BATCHES = last_batches.delete().where(last_batches.c.at < bindparam("before"))
_FORGET_ERASURES = erasures.delete().where(erasures.c.at < bindparam("before"))
_IN_RANGE = (charges.c.path >= bindparam("low")) & (charges.c.path < bindparam("high"))
_PATHS = select(charges.c.path).where(_IN_RANGE).order_by(charges.c.path).limit(CHARGES_PER_PAGE)
_PAGE = _PATHS.add_columns(*(charges.c[name] for name in Figures._fields)).where(
    charges.c.day.between(bindparam("since"), bindparam("until"))
)
# One statement, so that both are as of one moment.
_SPENT = select(
    select(func.sum(charges.c.input_tokens + charges.c.output_tokens))
    .where(_IN_RANGE)
    .scalar_subquery(),
    select(last_batches.c.number)
    .where(last_batches.c.process == bindparam("process"))
    .scalar_subquery(),
)

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Settled(NamedTuple):
    has_more: bool
    # Whether an erased name may have been among the batches that were removed.
    needs_scrub: bool


def append(connection: Connection, batch: CountBatch) -> None:
    row = {"process": batch.process, "number": batch.number, "data": _encode(batch.counts)}
    _APPEND.run(connection, [row])


def has_unsettled(connection: Connection) -> bool:
    return bool(connection.scalar(select(exists().select_from(counts))))


def settle(connection: Connection, at: int, nowait: bool) -> Settled:
    connection.execute(_LOCK_NOW if nowait else _LOCK).close()
    if not (batches := connection.execute(_OLDEST).all()):
        return Settled(has_more=False, needs_scrub=False)
    processes = {"processes": list({batch.process for batch in batches})}
    last = dict(connection.execute(_LAST_BATCHES, processes).all())
    erased = dict(connection.execute(select(erasures.c.digest, erasures.c.at)).all())
    taken: list[int] = []
    new: list[Count] = []
    for batch_id, process, number, data in batches:
        if len(new) >= _COUNTS_PER_PAGE:
            break
        taken.append(batch_id)
        if number > last.get(process, 0):
            last[process] = number
            new += (Count(ChargeKey(*k), since, Figures(*f)) for k, since, f in json.loads(data))
    _put(connection, charges, _sum, _to_rows(list(to_additions(new, erased).items())))
    marks = [{"process": process, "number": number, "at": at} for process, number in last.items()]
    _put(connection, last_batches, _greater, marks)
    defer(connection, _REMOVE, {"ids": taken})
    defer(connection, _FORGET_BATCHES, {"before": at - LAST_BATCH_LIFE})
    if erased:
        defer(connection, _FORGET_ERASURES, {"before": at - ERASURE_LIFE})
    has_more = len(taken) < len(batches) or len(batches) == _BATCHES_PER_PAGE
    return Settled(has_more, needs_scrub=bool(erased))


def page(connection: Connection, wanted: ChargeRange) -> ChargePage:
    found = connection.execute(_PAGE, wanted._asdict())
    rows = [(path, Figures(*figures)) for path, *figures in found]
    return ChargePage(rows, wanted.after(rows[-1][0]) if len(rows) == CHARGES_PER_PAGE else None)


def spent(connection: Connection, process: int, wanted: ChargeRange) -> Spent:
    values = {"low": wanted.low, "high": wanted.high, "process": process}
    tokens, last_batch = connection.execute(_SPENT, values).one()
    return Spent(int(tokens or 0), last_batch or 0)


def erase(connection: Connection, owner: tuple[str, ...], at: int) -> bool:
    connection.execute(_LOCK).close()
    _put(connection, erasures, _greater, [{"digest": erasure_digest(owner), "at": at}])
    for low, high, *_ in erased_ranges(owner):
        if paths := connection.scalars(_PATHS, {"low": low, "high": high}).all():
            defer(connection, charges.delete().where(charges.c.path.between(low, paths[-1])))
        if len(paths) == CHARGES_PER_PAGE:
            return True
    return False


def restore(connection: Connection, rows: Sequence[ChargeRow]) -> None:
    connection.execute(_LOCK).close()
    _put(connection, charges, _greater, _to_rows(rows))


def _to_rows(rows: Sequence[ChargeRow]) -> list[dict[str, Any]]:
    return [{"path": path, "day": day_of(path), **figures._asdict()} for path, figures in rows]


_Merge = Callable[[Any, Any], Any]


def _sum(stored: Any, given: Any) -> Any:
    return stored + given


def _greater(stored: Any, given: Any) -> Any:
    return case((stored > given, stored), else_=given)


def _put(connection: Connection, table: Table, merge: _Merge, rows: list[dict[str, Any]]) -> None:
    """Insert the rows. Where one is stored already, merge its numbers with those given."""
    if rows:
        defer(connection, _upsert(connection.dialect.name, table, merge), rows)


@lru_cache(maxsize=16)
def _upsert(dialect: str, table: Table, merge: _Merge) -> Executable:
    columns = [each for each in table.c if not each.primary_key and each.name != "day"]
    if dialect == "mysql":
        row = mysql.insert(table).inline()
        merged = {each.name: merge(each, row.inserted[each.name]) for each in columns}
        return row.on_duplicate_key_update(merged)
    insert = (sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)).inline()
    merged = {each.name: merge(each, insert.excluded[each.name]) for each in columns}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=merged)
