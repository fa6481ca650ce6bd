"""Which process runs a named job."""

from sqlalchemy import Connection, select

from runtime.storage.sql.schema import leases, processes


def take(connection: Connection, name: str, process: int, tick: float | None) -> bool:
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


def release(connection: Connection, name: str, process: int) -> None:
    held = (leases.c.name == name) & (leases.c.process == process)
    if not connection.execute(leases.delete().where(held, leases.c.tick.is_(None))).rowcount:
        connection.execute(leases.update().where(held).values(process=None))


def last_tick(connection: Connection, name: str) -> float | None:
    tick: float | None = connection.scalar(select(leases.c.tick).where(leases.c.name == name))
    return tick
