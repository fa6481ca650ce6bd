"""How processes coordinate: heartbeats, claims, notices, and leases on named jobs."""

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, or_, select

from runtime.storage.base import DEFAULT_SILENCE, FORMAT_VERSION, Beat
from runtime.storage.encoding import to_key
from runtime.storage.sql.schema import leases, news, notices, processes, sessions, turns, watches
from runtime.values.keys import SessionKey
from runtime.values.records import Claim

_CLAIMS = select(sessions.c.path, turns.c.process, turns.c.run).join_from(
    turns, sessions, turns.c.session_id == sessions.c.id
)
_NOTICES = select(notices.c.id, notices.c.path).where(notices.c.process == bindparam("process"))
_LIVING = select(processes.c.id)
_PEERS = processes.alias("peers")
_OF_PEERS = [
    select(each).scalar_subquery()
    for each in (
        func.min(func.coalesce(_PEERS.c.version, 1)),
        func.min(func.coalesce(_PEERS.c.silence, DEFAULT_SILENCE)),
        func.max(func.coalesce(_PEERS.c.silence, DEFAULT_SILENCE)),
    )
]
_SILENCE = func.coalesce(processes.c.silence, DEFAULT_SILENCE)
_LEFTOVERS = {
    processes: processes.c.beat_at + _SILENCE < bindparam("now"),
    notices: notices.c.process.not_in(_LIVING),
    watches: watches.c.process.not_in(_LIVING),
    news: news.c.process.not_in(_LIVING),
    leases: leases.c.tick.is_(None) & leases.c.process.not_in(_LIVING),
}
_HAS_LEFTOVERS = select(or_(*(exists().where(each) for each in _LEFTOVERS.values())))


def beat(connection: Connection, process: int, silence: float, clock: ColumnElement[float]) -> Beat:
    values = {"beat_at": clock, "version": FORMAT_VERSION, "silence": silence}
    answer = processes.c.beat_at, *_OF_PEERS
    mine = processes.c.id == process
    update = processes.update().where(mine).values(values)
    if connection.dialect.update_returning:
        if row := connection.execute(update.returning(*answer)).first():
            return Beat(*row)
        is_known = False
    else:
        is_known = connection.execute(update).rowcount > 0
    if not is_known:
        connection.execute(processes.insert().values(id=process, **values))
    return Beat(*connection.execute(select(*answer).where(mine)).one())


def known_processes(connection: Connection) -> set[int]:
    return set(connection.scalars(_LIVING))


def _claims(connection: Connection, *where: ColumnElement[bool]) -> list[tuple[SessionKey, Claim]]:
    rows = connection.execute(_CLAIMS.where(*where))
    return [(to_key(path), Claim(process, run)) for path, process, run in rows]


def claims_of(connection: Connection, process: int) -> list[tuple[SessionKey, Claim]]:
    return _claims(connection, turns.c.process == process)


def has_leftovers(connection: Connection, now: float) -> bool:
    return bool(connection.scalar(_HAS_LEFTOVERS, {"now": now}))


def forget_silent(connection: Connection, now: float) -> None:
    for table, condition in _LEFTOVERS.items():
        connection.execute(table.delete().where(condition), {"now": now})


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
    for table in (notices, watches, news):
        connection.execute(table.delete().where(table.c.process == process))


def take_lease(connection: Connection, name: str, process: int, tick: float | None) -> bool:
    named = leases.c.name == name
    row = connection.execute(select(leases).where(named).with_for_update()).first()
    if row is None:
        connection.execute(leases.insert().values(name=name, process=process, tick=tick))
        return True
    if tick is not None and row.tick is not None and tick <= row.tick:
        return False
    if row.process not in (None, process) and connection.scalar(
        select(processes.c.beat_at).where(processes.c.id == row.process)
    ):
        return False
    values = {"process": process, "tick": row.tick if tick is None else tick}
    connection.execute(leases.update().where(named).values(values))
    return True


def release_lease(connection: Connection, name: str, process: int) -> None:
    held = (leases.c.name == name) & (leases.c.process == process)
    if not connection.execute(leases.delete().where(held, leases.c.tick.is_(None))).rowcount:
        connection.execute(leases.update().where(held).values(process=None))


def last_tick(connection: Connection, name: str) -> float | None:
    tick: float | None = connection.scalar(select(leases.c.tick).where(leases.c.name == name))
    return tick
