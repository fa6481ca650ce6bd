"""Queries of conversations. Each is one statement, and so sees one moment."""

from itertools import groupby

from sqlalchemy import Connection, bindparam, select

from runtime.storage.encoding import (
    decode_message,
    decode_session,
    decode_turn,
    path_range,
    to_path,
)
from runtime.storage.sql.schema import messages, sessions, turns
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord, StoredTurn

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


def recent_sessions(
    connection: Connection, scope: tuple[str, str, str], limit: int | None, offset: int
) -> list[SessionRecord]:
    low, high = path_range(scope)
    query = (
        select(sessions)
        .where(sessions.c.path >= low, sessions.c.path < high)
        .order_by(sessions.c.updated_at.desc(), sessions.c.path)
        .limit(limit)
        .offset(offset)
    )
    return [decode_session(row) for row in connection.execute(query)]
