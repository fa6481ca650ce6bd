"""Queries of conversations. Each is one statement, and so sees one moment."""

from collections.abc import Sequence
from itertools import groupby

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from runtime.storage.base import Scan
from runtime.storage.encoding import (
    decode_message,
    decode_session,
    decode_turn,
    path_range,
    to_path,
)
from runtime.storage.ledger import SummaryKind
from runtime.storage.sql.schema import messages, sessions, summaries, turns
from runtime.values.keys import SessionKey
from runtime.values.messages import Usage
from runtime.values.records import Marks, SessionRecord, StoredTurn, Summary

_SESSION = select(sessions).where(sessions.c.path == bindparam("path"))
_TURN_COLUMNS = list(turns.c)[1:]
_TURNS = (
    select(*_TURN_COLUMNS, *list(messages.c)[1:])
    .join_from(
        turns,
        messages,
        (messages.c.session_id == turns.c.session_id) & (messages.c.turn == turns.c.number),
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


def session(connection: Connection, key: SessionKey) -> SessionRecord | None:
    row = connection.execute(_SESSION, {"path": to_path(key)}).first()
    return decode_session(row, key) if row else None


def turn_range(connection: Connection, session_id: int, first: int, last: int) -> list[StoredTurn]:
    rows = connection.execute(_TURNS, {"id": session_id, "first": first, "last": last}).all()
    width = len(_TURN_COLUMNS)
    return [
        StoredTurn(decode_turn(turn), tuple(decode_message(row[width:]) for row in group))
        for turn, group in groupby(rows, lambda row: row[:width])
    ]


def marks(connection: Connection, session_id: int) -> Marks:
    rows = connection.execute(_MARKS, {"id": session_id}).all()
    found = {slot: Summary(through, text) for _, slot, through, text in rows}
    return Marks(rows[0].cut, *map(found.get, SummaryKind)) if rows else Marks()


def _owned_by(parts: Sequence[str]) -> ColumnElement[bool]:
    low, high = path_range(parts)
    return (sessions.c.path >= low) & (sessions.c.path < high)


def scan(connection: Connection, scan: Scan) -> list[SessionRecord]:
    query = select(sessions).order_by(sessions.c.path).limit(scan.limit)
    if scan.owner:
        query = query.where(_owned_by(scan.owner))
    if scan.after is not None:
        query = query.where(sessions.c.path > to_path(scan.after))
    if scan.idle_before is not None:
        query = query.where(sessions.c.updated_at < scan.idle_before)
    if scan.behind:
        query = query.where(sessions.c.cut > sessions.c.latest_summary)
    return [decode_session(row) for row in connection.execute(query)]


def usage(connection: Connection, owner: tuple[str, ...]) -> Usage:
    counts = (sessions.c.input_tokens, sessions.c.output_tokens, sessions.c.cached_tokens)
    totals = connection.execute(select(*map(func.sum, counts)).where(_owned_by(owner))).one()
    return Usage(*(int(total or 0) for total in totals))


def recent_sessions(
    connection: Connection, scope: tuple[str, str, str], limit: int | None, offset: int
) -> list[SessionRecord]:
    query = (
        select(sessions)
        .where(_owned_by(scope))
        .order_by(sessions.c.updated_at.desc(), sessions.c.path)
        .limit(limit)
        .offset(offset)
    )
    return [decode_session(row) for row in connection.execute(query)]
