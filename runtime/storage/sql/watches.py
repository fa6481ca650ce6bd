"""Watches and news on SQL. `storage/news.py` says what they are."""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import Connection, bindparam, select

from runtime.storage.encoding import Row, to_key, to_path
from runtime.storage.ledger import Ledger
from runtime.storage.news import NEWS_PER_READ, PRESENCE, News, NewsKind, news_of, scope_path
from runtime.storage.sql.pipeline import defer
from runtime.storage.sql.schema import news, watches
from runtime.storage.sql.statement import Statement
from runtime.values.keys import SessionKey

_PATHS = bindparam("watched", expanding=True, type_=watches.c.path.type)
WATCHERS = select(watches).where(watches.c.path.in_(_PATHS))
_OWN = watches.c.process == bindparam("process")
_UNWATCH = watches.delete().where(_OWN, watches.c.path.in_(_PATHS))
# One row with nulls if there is no news, and no row if the watches are gone.
_NEWS = (
    select(news.c.id, news.c.path, news.c.kind)
    .outerjoin_from(watches, news, news.c.process == watches.c.process)
    .where(_OWN, watches.c.path == PRESENCE)
    .order_by(news.c.id)
    .limit(NEWS_PER_READ)
)
_CLEAR = news.delete().where(news.c.id.in_(bindparam("ids", expanding=True, type_=news.c.id.type)))
_INSERT_WATCH, _INSERT_NEWS = Statement.insert(watches), Statement.insert(news)


def paths_of(keys: Mapping[str, SessionKey]) -> list[str]:
    """The values for `WATCHERS`. `keys` are by their paths."""
    # There are twice as many as keys whatever they are, so that SQLite's statement is cached.
    return [*keys, *map(scope_path, keys.values())]


def add_watchers(ledgers: Iterable[Ledger], found: Sequence[Row]) -> None:
    if not found:
        return
    of_path: dict[str, list[int]] = {}
    for row in found:
        of_path.setdefault(row["path"], []).append(row["process"])
    for ledger in ledgers:
        paths = to_path(ledger.key), scope_path(ledger.key)
        ledger.watchers = {process for path in paths for process in of_path.get(path, ())}


def save_news(connection: Connection, ledgers: Iterable[Ledger]) -> None:
    rows = (
        {"process": process, "path": to_path(ledger.key), "kind": kind.value}
        for ledger in ledgers
        for process in ledger.watchers
        for kind in news_of(ledger)
    )
    _INSERT_NEWS.run(connection, rows)


def watch(connection: Connection, process: int, add: Sequence[str], remove: Sequence[str]) -> None:
    defer(connection, _UNWATCH, {"process": process, "watched": [*add, *remove]})
    _INSERT_WATCH.run(connection, ({"path": path, "process": process} for path in add))
    if PRESENCE in remove:
        defer(connection, news.delete().where(news.c.process == process))


def news_for(connection: Connection, process: int) -> dict[int, News] | None:
    if not (rows := connection.execute(_NEWS, {"process": process}).all()):
        return None
    return {id: News(to_key(path), NewsKind(kind)) for id, path, kind in rows if id is not None}


def clear_news(connection: Connection, ids: list[int]) -> None:
    defer(connection, _CLEAR, {"ids": ids})
