"""Load and save the ledgers of a batch, in a number of statements that does not grow with it."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select

from runtime.storage.base import Write
from runtime.storage.encoding import (
    Row,
    decode_session,
    decode_turn,
    encode_message,
    encode_session,
    encode_turn,
    encode_unclaimed,
    to_path,
)
from runtime.storage.ledger import Ledger
from runtime.storage.sql.schema import (
    messages,
    notices,
    sessions,
    summaries,
    turns,
    unclaimed,
    vector_marks,
    vectors,
)
from runtime.storage.sql.statement import Statement, named_rows
from runtime.storage.sql.vectors import save as save_vectors
from runtime.values.keys import SessionKey
from runtime.values.records import TurnRecord

_IDS = bindparam("ids", expanding=True, type_=sessions.c.id.type)
_LOCK = (
    select(sessions)
    .where(sessions.c.path.in_(bindparam("paths", expanding=True, type_=sessions.c.path.type)))
    .order_by(sessions.c.id)
    .with_for_update()
)
_TAILS = (
    select(turns)
    .join(sessions, (turns.c.session_id == sessions.c.id) & (turns.c.number >= sessions.c.head))
    .where(sessions.c.id.in_(_IDS))
)
_REQUESTED = select(turns).where(
    turns.c.session_id.in_(_IDS),
    turns.c.request_id.in_(bindparam("requests", expanding=True, type_=turns.c.request_id.type)),
)
_DROP = (
    vectors.delete().where(vectors.c.session_id.in_(_IDS)),
    vector_marks.delete().where(vector_marks.c.session_id.in_(_IDS)),
    summaries.delete().where(summaries.c.session_id.in_(_IDS)),
    messages.delete().where(messages.c.session_id.in_(_IDS)),
    turns.delete().where(turns.c.session_id.in_(_IDS)),
    sessions.delete().where(sessions.c.id.in_(_IDS)),
)
_REMOVE_UNCLAIMED = unclaimed.delete().where(unclaimed.c.session_id.in_(_IDS))

_INSERT_SESSION = Statement.insert(sessions)
# SQLite rewrites the index of any column that is set, even to the value it had.
_UPDATE_SESSION = Statement.update(sessions, unchanged="path")
_INSERT_TURN, _UPDATE_TURN = Statement.insert(turns), Statement.update(turns)
_INSERT_MESSAGE, _INSERT_NOTICE = Statement.insert(messages), Statement.insert(notices)
_INSERT_SUMMARY, _INSERT_UNCLAIMED = Statement.insert(summaries), Statement.insert(unclaimed)
_DELETE_SUMMARY = Statement(
    summaries.delete().where(
        summaries.c.session_id == bindparam("id"), summaries.c.slot == bindparam("name")
    ),
    {"id": "session_id", "name": "slot"},
    width=2,
)


def load(connection: Connection, writes: Sequence[Write[Any]]) -> dict[SessionKey, Ledger]:
    keys = {to_path(write.key): write.key for write in writes}
    found = {
        row["path"]: decode_session(row, keys[row["path"]])
        for row in named_rows(connection.execute(_LOCK, {"paths": list(keys)}))
    }
    tails: dict[int, list[TurnRecord]] = {session.id: [] for session in found.values()}
    if tails:
        rows = named_rows(connection.execute(_TAILS, {"ids": list(tails)}))
        if requests := list({write.wanted for write in writes if write.wanted is not None}):
            wanted = {"ids": list(tails), "requests": requests}
            rows += named_rows(connection.execute(_REQUESTED, wanted))
        for row in rows:
            tails[row["session_id"]].append(decode_turn(row))
    return {
        key: Ledger(key, session := found.get(path), tails[session.id] if session else ())
        for path, key in keys.items()
    }


def save(connection: Connection, ledgers: Collection[Ledger], process: int) -> set[int]:
    """Return the processes that were left a notice."""
    if dropped := [ledger.dropped.id for ledger in ledgers if ledger.dropped]:
        for statement in _DROP:
            connection.execute(statement, {"ids": dropped})

    rows: dict[Statement, list[Row]] = {
        statement: []
        for statement in (
            _INSERT_SESSION,
            _UPDATE_SESSION,
            _INSERT_TURN,
            _UPDATE_TURN,
            _INSERT_MESSAGE,
            _DELETE_SUMMARY,
            _INSERT_SUMMARY,
            _INSERT_UNCLAIMED,
            _INSERT_NOTICE,
        )
    }
    no_longer_unclaimed = []
    # In order of key, so that two batches which make the same sessions cannot deadlock.
    for ledger in sorted(ledgers, key=lambda ledger: ledger.key):
        rows[_INSERT_NOTICE] += [
            {"process": other, "path": to_path(ledger.key)} for other in ledger.to_notify(process)
        ]
        removed, added = ledger.unclaimed_change()
        if removed:
            no_longer_unclaimed.append(removed.session_id)
        if added:
            rows[_INSERT_UNCLAIMED].append(encode_unclaimed(added))
        session = ledger.session
        if session is None:
            continue
        if session is not ledger.loaded:
            rows[_INSERT_SESSION if ledger.is_new else _UPDATE_SESSION].append(
                encode_session(session)
            )
        for number in sorted(ledger.changed):
            rows[_INSERT_TURN if ledger.is_new_turn(number) else _UPDATE_TURN].append(
                {"session_id": session.id, **encode_turn(ledger.turns[number])}
            )
        rows[_INSERT_MESSAGE] += [
            {"session_id": session.id, **encode_message(row)} for row in ledger.new_rows
        ]
        for slot, summary in ledger.summaries.items():
            place = {"session_id": session.id, "slot": slot.value}
            rows[_DELETE_SUMMARY].append(place)
            rows[_INSERT_SUMMARY].append(place | summary._asdict())
        for change in ledger.vectors:
            save_vectors(connection, session.id, change)
    if no_longer_unclaimed:
        connection.execute(_REMOVE_UNCLAIMED, {"ids": no_longer_unclaimed})
    for each, values in rows.items():
        each.run(connection, values)
    return {row["process"] for row in rows[_INSERT_NOTICE]}
