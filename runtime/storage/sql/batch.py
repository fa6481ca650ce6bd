"""Load and save the ledgers of a batch, in one request each, or one for each megabyte."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from runtime.storage.base import Write, WriteOutcome, apply_all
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
from runtime.storage.faults import is_undecodable
from runtime.storage.ledger import Ledger
from runtime.storage.sql.blobs import save as save_blobs
from runtime.storage.sql.charges import append as append_counts
from runtime.storage.sql.pipeline import defer, fetch
from runtime.storage.sql.reminders import save as save_reminders
from runtime.storage.sql.schema import (
    blobs,
    messages,
    notices,
    sessions,
    summaries,
    turns,
    unclaimed,
    vector_marks,
    vectors,
)
from runtime.storage.sql.statement import Statement
from runtime.storage.sql.vectors import save as save_vectors
from runtime.storage.sql.watches import WATCHERS, add_watchers, paths_of, save_news
from runtime.values.keys import SessionKey
from runtime.values.records import Claim, SessionRecord, TurnRecord

_IDS = bindparam("ids", expanding=True, type_=sessions.c.id.type)
_IN_BATCH = sessions.c.path.in_(bindparam("paths", expanding=True, type_=sessions.c.path.type))
_LOCK = select(sessions).where(_IN_BATCH).order_by(sessions.c.id).with_for_update()
# In a small table MySQL would scan by id, and so meet the locks of other sessions.
_LOCK_NOW = _LOCK.with_for_update(nowait=True).with_hint(
    sessions, "FORCE INDEX (runtime_sessions_path)", "mysql"
)
_LOCK_DAMAGED = (
    select(sessions.c.id, sessions.c.updated_at)
    .where(sessions.c.path == bindparam("path"))
    .with_for_update()
)
_CLAIMS = select(turns.c.process, turns.c.run).where(
    turns.c.session_id == bindparam("id"), turns.c.process.is_not(None)
)
# Not joined to `_LOCK`: a statement that waited for a lock sees other rows as they were before.
_TAILS = (
    select(turns)
    .join(sessions, (turns.c.session_id == sessions.c.id) & (turns.c.number >= sessions.c.head))
    .where(_IN_BATCH)
)
_REQUESTED = (
    select(turns)
    .join(sessions, turns.c.session_id == sessions.c.id)
    .where(
        _IN_BATCH,
        turns.c.request_id.in_(
            bindparam("requests", expanding=True, type_=turns.c.request_id.type)
        ),
    )
)
_DROP = (
    blobs.delete().where(blobs.c.session_id.in_(_IDS)),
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


class Applied(NamedTuple):
    ledgers: dict[SessionKey, Ledger]
    outcomes: list[WriteOutcome]


def load(
    connection: Connection, writes: Sequence[Write[Any]], nowait: bool = False
) -> dict[SessionKey, Ledger]:
    try:
        return _load(connection, writes, nowait)
    except Exception as error:
        if not is_undecodable(error):
            raise
    by_key: dict[SessionKey, list[Write[Any]]] = {}
    for write in writes:
        by_key.setdefault(write.key, []).append(write)
    if len(by_key) == 1:
        key = writes[0].key
        found = connection.execute(_LOCK_DAMAGED, {"path": to_path(key)}).one()
        ledger = Ledger.of_damaged(SessionRecord(found.id, key, 0, found.updated_at))
        [watchers] = fetch(connection, [WATCHERS], {"watched": paths_of({to_path(key): key})})
        add_watchers([ledger], watchers)
        return {key: ledger}
    return {key: load(connection, own, nowait)[key] for key, own in by_key.items()}


def _load(
    connection: Connection, writes: Sequence[Write[Any]], nowait: bool
) -> dict[SessionKey, Ledger]:
    keys = {to_path(write.key): write.key for write in writes}
    requests = list({write.wanted for write in writes if write.wanted is not None})
    lock = _LOCK_NOW if nowait else _LOCK
    queries = (lock, WATCHERS, _TAILS, _REQUESTED) if requests else (lock, WATCHERS, _TAILS)
    values = {"paths": list(keys), "watched": paths_of(keys), "requests": requests}
    answers = fetch(connection, queries, values)
    found = {row["path"]: decode_session(row, keys[row["path"]]) for row in next(answers)}
    watchers = next(answers)
    tails: dict[int, list[TurnRecord]] = {session.id: [] for session in found.values()}
    if tails:
        for row in chain.from_iterable(answers):
            # A session that was made just after `_LOCK` is not locked, and counts as missing.
            if row["session_id"] in tails:
                tails[row["session_id"]].append(decode_turn(row))
    ledgers = {
        key: Ledger(key, session := found.get(path), tails[session.id] if session else ())
        for path, key in keys.items()
    }
    add_watchers(ledgers.values(), watchers)
    return ledgers


def apply(
    ledgers: dict[SessionKey, Ledger], writes: Sequence[Write[Any]], early: Applied | None = None
) -> Applied:
    """`early` is the result on an earlier load. It stands if nothing has changed since."""
    if early and all(_same_load(each, early.ledgers[key]) for key, each in ledgers.items()):
        for key, each in ledgers.items():
            early.ledgers[key].watchers = each.watchers
        return early
    return Applied(ledgers, apply_all(ledgers, writes))


def _same_load(one: Ledger, other: Ledger) -> bool:
    if one.damaged or other.damaged or other.dropped_damaged:
        return False
    return (one.loaded, one.loaded_turns) == (other.loaded, other.loaded_turns)


def save(connection: Connection, ledgers: Collection[Ledger], process: int) -> set[int]:
    """Return the processes that were left a notice. What is deferred goes with the commit."""
    for ledger in ledgers:
        if ledger.dropped and ledger.dropped_damaged:
            claims = connection.execute(_CLAIMS, {"id": ledger.dropped.id})
            ledger.loaded_claims.update(Claim(*each) for each in claims)
    if dropped := [ledger.dropped.id for ledger in ledgers if ledger.dropped]:
        # Not deferred, since each can take long and must have the whole deadline to itself.
        for statement in _DROP:
            connection.execute(statement, {"ids": dropped})

    rows: dict[Statement, list[Row]] = {
        statement: []
        for statement in (
            _INSERT_SESSION,
            _UPDATE_SESSION,
            _DELETE_SUMMARY,
            _INSERT_SUMMARY,
            _INSERT_UNCLAIMED,
            _INSERT_NOTICE,
        )
    }
    no_longer_unclaimed = []
    # In order of key, so that two batches which make the same sessions cannot deadlock.
    ledgers = sorted(ledgers, key=lambda ledger: ledger.key)
    for ledger in ledgers:
        if ledger.counts:
            append_counts(connection, ledger.counts)
        rows[_INSERT_NOTICE] += [
            {"process": other, "path": to_path(ledger.key)} for other in ledger.to_notify(process)
        ]
        removed, added = ledger.unclaimed_change()
        if removed:
            no_longer_unclaimed.append(removed.session_id)
        elif ledger.dropped and ledger.dropped_damaged:
            no_longer_unclaimed.append(ledger.dropped.id)
        if added:
            rows[_INSERT_UNCLAIMED].append(encode_unclaimed(added))
        session = ledger.session
        if session is None:
            continue
        if session is not ledger.loaded:
            rows[_INSERT_SESSION if ledger.is_new else _UPDATE_SESSION].append(
                encode_session(session)
            )
        for slot, summary in ledger.summaries.items():
            place = {"session_id": session.id, "slot": slot.value}
            rows[_DELETE_SUMMARY].append(place)
            if summary is not None:
                rows[_INSERT_SUMMARY].append(place | summary._asdict())
        for change in ledger.vectors:
            save_vectors(connection, session.id, change)
        if ledger.new_blobs:
            save_blobs(connection, session.id, ledger.new_blobs)
    if no_longer_unclaimed:
        defer(connection, _REMOVE_UNCLAIMED, {"ids": no_longer_unclaimed})
    for each, values in rows.items():
        each.run(connection, values)
    save_reminders(connection, ledgers)
    # These can be very many, so each is encoded only when its statement is due.
    _INSERT_TURN.run(connection, _turn_rows(ledgers, new=True))
    _UPDATE_TURN.run(connection, _turn_rows(ledgers, new=False))
    _INSERT_MESSAGE.run(connection, _message_rows(ledgers))
    save_news(connection, ledgers)
    return {row["process"] for row in rows[_INSERT_NOTICE]}


def _turn_rows(ledgers: Iterable[Ledger], *, new: bool) -> Iterator[Row]:
    for ledger in ledgers:
        if session := ledger.session:
            for number in sorted(ledger.changed):
                if ledger.is_new_turn(number) == new:
                    yield {"session_id": session.id, **encode_turn(ledger.turns[number])}


def _message_rows(ledgers: Iterable[Ledger]) -> Iterator[Row]:
    for ledger in ledgers:
        if session := ledger.session:
            for row in ledger.new_rows:
                yield {"session_id": session.id, **encode_message(row)}
