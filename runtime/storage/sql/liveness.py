"""Heartbeats, and the notices that processes leave for each other."""

from sqlalchemy import ColumnElement, Connection, bindparam, exists, or_, select

from runtime.storage.encoding import to_key
from runtime.storage.sql.schema import leases, notices, processes, sessions, turns
from runtime.values.keys import SessionKey
from runtime.values.records import Claim

_CLAIMS = select(sessions.c.path, turns.c.process, turns.c.run).join_from(
    turns, sessions, turns.c.session_id == sessions.c.id
)
_NOTICES = select(notices.c.id, notices.c.path).where(notices.c.process == bindparam("process"))
_LIVING = select(processes.c.id)
_LEFTOVERS = {
    processes: processes.c.beat_at < bindparam("since"),
    notices: notices.c.process.not_in(_LIVING),
    leases: leases.c.tick.is_(None) & leases.c.process.not_in(_LIVING),
}
_HAS_LEFTOVERS = select(or_(*(exists().where(each) for each in _LEFTOVERS.values())))


def beat(connection: Connection, process: int, clock: ColumnElement[float]) -> float:
    now = float(connection.execute(select(clock)).scalar_one())
    mine = processes.update().where(processes.c.id == process).values(beat_at=now)
    if not connection.execute(mine).rowcount:
        connection.execute(processes.insert().values(id=process, beat_at=now))
    return now


def _claims(connection: Connection, *where: ColumnElement[bool]) -> list[tuple[SessionKey, Claim]]:
    rows = connection.execute(_CLAIMS.where(*where))
    return [(to_key(path), Claim(process, run)) for path, process, run in rows]


def claims_of(connection: Connection, process: int) -> list[tuple[SessionKey, Claim]]:
    return _claims(connection, turns.c.process == process)


def has_leftovers(connection: Connection, since: float) -> bool:
    return bool(connection.scalar(_HAS_LEFTOVERS, {"since": since}))


def forget_silent(connection: Connection, since: float) -> None:
    for table, condition in _LEFTOVERS.items():
        connection.execute(table.delete().where(condition), {"since": since})


def claims_of_forgotten(connection: Connection) -> list[tuple[SessionKey, Claim]]:
    # Ids are never negative. Unlike IS NOT NULL, a range makes every planner use the index.
    return _claims(connection, turns.c.process >= 0, turns.c.process.not_in(_LIVING))


def notices_for(connection: Connection, process: int) -> dict[int, str]:
    return {row.id: row.path for row in connection.execute(_NOTICES, {"process": process})}


def clear_notices(connection: Connection, ids: list[int]) -> None:
    statement = notices.delete().where(notices.c.id == bindparam("taken"))
    connection.execute(statement, [{"taken": each} for each in ids])


def retire(connection: Connection, process: int) -> None:
    connection.execute(processes.delete().where(processes.c.id == process))
    connection.execute(notices.delete().where(notices.c.process == process))
