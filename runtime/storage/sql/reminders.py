"""The statements that keep and read the index of when each session's reminders are due."""

from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, func, select

from runtime.storage.encoding import Row, to_key
from runtime.storage.ledger import Ledger
from runtime.storage.sql.pipeline import defer
from runtime.storage.sql.schema import reminders, sessions
from runtime.storage.sql.statement import Statement
from runtime.values.keys import SessionKey

_INSERT = Statement.insert(reminders)
_REMOVE = reminders.delete().where(
    reminders.c.session_id.in_(bindparam("ids", expanding=True, type_=sessions.c.id.type))
)


def save(connection: Connection, ledgers: Iterable[Ledger]) -> None:
    outdated: list[int] = []
    rows: list[Row] = []
    for ledger in ledgers:
        if (entries := ledger.reminder_change()) is None:
            continue
        if before := ledger.dropped or ledger.loaded:
            outdated.append(before.id)
        if session := ledger.session:
            place = {"session_id": session.id, "tenant": ledger.key.tenant}
            rows += [{**place, "queue": queue, "due": due} for queue, due in entries.items()]
    if outdated:
        defer(connection, _REMOVE, {"ids": outdated})
    _INSERT.run(connection, rows)


def due(connection: Connection, queue: str, now: int, limit: int) -> list[tuple[int, SessionKey]]:
    place = func.row_number().over(partition_by=reminders.c.tenant, order_by=reminders.c.due)
    page = (
        select(reminders.c.session_id, reminders.c.due, place.label("place"))
        .where(reminders.c.queue == queue, reminders.c.due <= now)
        .order_by("place", reminders.c.due)
        .limit(limit)
        .subquery()
    )
    query = (
        select(sessions.c.id, sessions.c.path)
        .join_from(page, sessions, sessions.c.id == page.c.session_id)
        .order_by(page.c.place, page.c.due)
    )
    return [(session_id, to_key(path)) for session_id, path in connection.execute(query)]
