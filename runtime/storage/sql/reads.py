"""Queries of conversations. Each that gives records is one statement, and so sees one moment."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    LargeBinary,
    Select,
    Table,
    bindparam,
    case,
    cast,
    func,
    null,
    select,
    union_all,
)

from runtime.storage.base import MAX_PAGE_BYTES, ROW_BYTES, Scan
from runtime.storage.encoding import (
    Row,
    decode_message,
    decode_session,
    decode_turn,
    decode_unclaimed,
    path_range,
    to_key,
    to_path,
)
from runtime.storage.faults import decoding, is_undecodable
from runtime.storage.ledger import SummaryKind
from runtime.storage.sql import recency
from runtime.storage.sql.pipeline import named_rows
from runtime.storage.sql.schema import messages, sessions, summaries, turns, unclaimed
from runtime.values.keys import SessionKey
from runtime.values.messages import Usage
from runtime.values.records import Marks, SessionRecord, StoredTurn, Summary, Unclaimed

_SUMMED_PER_PAGE = 5000

_SESSION = select(sessions).where(sessions.c.path == bindparam("path"))
# The two tables share some names, so a joined row is split before its values are named.
_TURN_NAMES = [each.name for each in turns.c if each.name != "session_id"]
_MESSAGE_NAMES = [each.name for each in messages.c if each.name != "session_id"]
# These can each hold a megabyte, so they come with a turn's first row and not with every one.
_LARGE = ("options", "metadata")
_TURN_COLUMNS = [
    case((messages.c.seq == 0, turns.c[name])) if name in _LARGE else turns.c[name]
    for name in _TURN_NAMES
]
_TURNS = (
    select(*_TURN_COLUMNS, *messages.c[*_MESSAGE_NAMES])
    .outerjoin_from(
        turns,
        messages,
        (messages.c.session_id == turns.c.session_id)
        & (messages.c.turn == turns.c.number)
        & (messages.c.seq >= bindparam("from_row"))
        # A planner does not carry a range across a join, and might read all the session's messages.
        & messages.c.turn.between(bindparam("first"), bindparam("last")),
    )
    .where(
        turns.c.session_id == bindparam("id"),
        turns.c.number.between(bindparam("first"), bindparam("last")),
    )
    .order_by(turns.c.number, messages.c.seq)
)
_MARKS = (
    select(sessions.c.cut, summaries.c.slot, summaries.c.through, summaries.c.text)
    .outerjoin_from(sessions, summaries, summaries.c.session_id == sessions.c.id)
    .where(sessions.c.id == bindparam("id"))
)


def _sizes(table: Table, turn: str, row_bytes: int, *large: str) -> Select[Any, Any]:
    # As bytes, since SQLite counts a text only up to its first NUL.
    lengths = (func.coalesce(func.length(cast(table.c[name], LargeBinary)), 0) for name in large)
    return (
        select(table.c[turn], func.sum(sum(lengths, row_bytes)))
        .where(
            table.c.session_id == bindparam("id"),
            table.c[turn].between(bindparam("first"), bindparam("last")),
        )
        .group_by(table.c[turn])
    )


_SIZES = union_all(
    _sizes(turns, "number", 0, *_LARGE),
    _sizes(messages, "turn", ROW_BYTES, "text", "parts", "metadata"),
)


def session(connection: Connection, key: SessionKey) -> SessionRecord | None:
    with decoding(key):
        rows = named_rows(connection.execute(_SESSION, {"path": to_path(key)}))
        return decode_session(rows[0], key) if rows else None


def turn_range(
    connection: Connection, session_id: int, first: int, last: int, from_row: int
) -> list[StoredTurn]:
    with decoding(session_id):
        rows = connection.execute(
            _TURNS, {"id": session_id, "first": first, "last": last, "from_row": from_row}
        ).all()
        width, found = len(_TURN_NAMES), []
        for _, group in groupby(rows, itemgetter(_TURN_NAMES.index("number"))):
            joined = list(group)
            record = decode_turn(dict(zip(_TURN_NAMES, joined[0][:width], strict=True)))
            named = (
                dict(zip(_MESSAGE_NAMES, row[width:], strict=True))
                for row in joined
                if row[width] is not None
            )
            found.append(StoredTurn(record, tuple(map(decode_message, named))))
        return found


def page_end(connection: Connection, session_id: int, first: int, last: int) -> int:
    room = MAX_PAGE_BYTES
    sizes = connection.execute(_SIZES, {"id": session_id, "first": first, "last": last})
    for number, size in sorted(sizes.all()):
        if (room := room - size) <= 0:
            return int(number)
    return last


def marks(connection: Connection, session_id: int) -> Marks:
    with decoding(session_id):
        rows = connection.execute(_MARKS, {"id": session_id}).all()
        found = {slot: Summary(through, text) for _, slot, through, text in rows}
        return Marks(rows[0].cut, *map(found.get, SummaryKind)) if rows else Marks()


def _between(path: ColumnElement[str], low: str, high: str | None) -> ColumnElement[bool]:
    return path >= low if high is None else (path >= low) & (path < high)


def _listed(
    connection: Connection, query: Select[Any], values: Row | None = None
) -> list[SessionRecord]:
    """If a text cannot be read, list the page without its texts, so that it can be erased."""
    try:
        return [decode_session(row) for row in named_rows(connection.execute(query, values))]
    except Exception as error:
        if not is_undecodable(error):
            raise
    texts = ("title", "reminders")
    columns = (null().label(each.name) if each.name in texts else each for each in sessions.c)
    rows = named_rows(connection.execute(query.with_only_columns(*columns), values))
    return [decode_session(row) for row in rows]


def scan(connection: Connection, scan: Scan) -> list[SessionRecord]:
    in_range = _between(sessions.c.path, *path_range(scan.owner, scan.after, scan.after_tenant))
    query = select(sessions).where(in_range).order_by(sessions.c.path).limit(scan.limit)
    if scan.idle_before is not None:
        query = query.where(sessions.c.updated_at < scan.idle_before)
    if scan.updated_since is not None:
        query = query.where(sessions.c.updated_at >= scan.updated_since)
    if scan.behind:
        query = query.where(sessions.c.cut > sessions.c.latest_summary)
    return _listed(connection, query)


def sessions_by_key(connection: Connection, keys: Sequence[SessionKey]) -> list[SessionRecord]:
    return _listed(connection, select(sessions).where(sessions.c.path.in_([*map(to_path, keys)])))


def usage_page(
    connection: Connection, owner: tuple[str, ...], after: SessionKey | None
) -> tuple[Usage, SessionKey | None]:
    path = sessions.c.path
    owned = _between(path, *path_range(owner, after))
    last = connection.scalar(
        select(path).where(owned).order_by(path).offset(_SUMMED_PER_PAGE - 1).limit(1)
    )
    counts = (sessions.c.input_tokens, sessions.c.output_tokens, sessions.c.cached_tokens)
    query = select(*map(func.sum, counts)).where(owned if last is None else owned & (path <= last))
    totals = Usage(*(int(total or 0) for total in connection.execute(query).one()))
    return totals, None if last is None else to_key(last)


def recent_sessions(
    connection: Connection, scope: tuple[str, str, str], limit: int, offset: int
) -> list[SessionRecord]:
    prefix, _ = path_range(scope)
    values = {"prefix": prefix, "limit": limit, "offset": offset}
    return _listed(connection, _recent(connection.dialect.name), values)


@cache
def _recent(dialect: str) -> Select[Any]:
    scope, conversation = recency.keys(dialect)
    return (
        select(sessions)
        # MariaDB would otherwise read every row of a scope that fills much of the table.
        .with_hint(sessions, f"FORCE INDEX ({recency.INDEX})", "mysql")
        .where(scope == bindparam("prefix"))
        .order_by(sessions.c.updated_at.desc(), conversation)
        .limit(bindparam("limit", type_=BigInteger))
        .offset(bindparam("offset", type_=BigInteger))
    )


def unclaimed_in_range(
    connection: Connection, queue: str, low: str, high: str | None, limit: int
) -> list[Unclaimed]:
    query = (
        select(unclaimed)
        .where(unclaimed.c.queue == queue, _between(unclaimed.c.path, low, high))
        .order_by(unclaimed.c.path)
        .limit(limit)
    )
    return [decode_unclaimed(row) for row in named_rows(connection.execute(query))]


def overdue(connection: Connection, now: int, limit: int) -> list[Unclaimed]:
    wake_at = unclaimed.c.wake_at
    query = select(unclaimed).where(wake_at <= now).order_by(wake_at).limit(limit)
    return [decode_unclaimed(row) for row in named_rows(connection.execute(query))]
