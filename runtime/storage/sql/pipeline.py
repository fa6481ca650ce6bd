"""Send a transaction's statements together, so that a commit takes two round trips.

The first request begins the transaction, locks and loads. The second saves and commits, though
on MySQL COMMIT is a third. To add a statement to the second, pass it to `defer`, or run it as a
`Statement`.

A request is one text of several statements, with their values written in by the driver. The server
runs them in order, gives each a snapshot of its own, and stops at the first that fails. This is not
psycopg's pipeline mode, in which a paused client would keep its locks for as long as it is paused.

Statements always run in the order in which they were given: one that is executed in the usual way
first sends those that were deferred. A deferred statement's error is raised by the call that sends
it. On SQLite, which has no round trips to save, nothing is deferred, and `fetch` and `Statement`
call the driver directly.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count, islice
from typing import Any, cast

from sqlalchemy import Connection, Dialect, Engine, Executable, Result, Select, event
from sqlalchemy.dialects import sqlite
from sqlalchemy.sql.compiler import SQLCompiler

from runtime.storage.base import MAX_COMMIT_BYTES
from runtime.storage.encoding import Row

# Given a cursor, a statement and sets of its values, it returns the SQL that would be sent.
Render = Callable[[Any, str, Sequence[Any]], Iterable[str]]

# Our execution options. The first is set on a connection, and the others on one call.
_DEFERRED, _RENDER_INTO, _ANSWER_INTO = "runtime_deferred", "runtime_render", "runtime_answer"


class _Deferred:
    def __init__(self, statements: Iterable[str]) -> None:
        self.statements = list(statements)
        self.size = 0

    def take(self, *more: str) -> str:
        statements, self.statements, self.size = self.statements, [], 0
        return ";".join([*statements, *more])


def install(engine: Engine, render: Render) -> None:
    """Hook in just above the driver, so that SQLAlchemy still binds values and handles errors.

    A hook returns True if it has taken the place of the driver's own call.
    """

    def execute_many(cursor: Any, statement: str, values: Sequence[Any], context: Any) -> bool:
        options = context.execution_options if context else {}
        if _RENDER_INTO in options:
            options[_RENDER_INTO].extend(render(cursor, statement, values))
            return True
        if (deferred := options.get(_DEFERRED)) and deferred.statements:
            _exchange(cursor, deferred.take())
        return False

    def execute(cursor: Any, statement: str, values: Any, context: Any) -> bool:
        return execute_many(cursor, statement, [values], context)

    def execute_text(cursor: Any, text: str, context: Any) -> bool:
        if (answers := context.execution_options.get(_ANSWER_INTO)) is None:
            return execute(cursor, text, None, context)
        answers.extend(_exchange(cursor, text))
        return True

    event.listen(engine, "do_executemany", execute_many)
    event.listen(engine, "do_execute", execute)
    event.listen(engine, "do_execute_no_params", execute_text)


def start(connection: Connection, *opening: str) -> None:
    """Let statements be deferred until `connection` is closed. `opening` are the first."""
    connection.execution_options(**{_DEFERRED: _Deferred(opening)})


def defer(
    connection: Connection, statement: Executable, values: Row | Sequence[Row] | None = None
) -> None:
    """Run a statement with the next request, usually the commit. Its result is dropped.

    An insert that leaves its key to the database must be `inline()`, or it would ask for the key.
    """
    if (deferred := _deferred(connection)) is None:
        connection.execute(statement, values).close()
        return
    for text in _render(connection, statement, values):
        # A server limits the size of a request, and a driver copies it several times.
        if deferred.size and deferred.size + len(text) > MAX_COMMIT_BYTES:
            flush(connection)
        deferred.statements.append(text)
        deferred.size += len(text)


def fetch(
    connection: Connection, queries: Sequence[Select[Any]], values: Mapping[str, Sequence[str]]
) -> Iterator[Sequence[Row]]:
    """Give each query's rows. A server gets all in one request. SQLite runs each when due.

    Each parameter of the queries is a list of texts.
    """
    answers: Iterable[Sequence[Any]]
    if (deferred := _deferred(connection)) is None:
        answers = (_fetch_from_sqlite(connection, query, values) for query in queries)
    else:
        texts = [text for query in queries for text in _render(connection, query, values)]
        answers = _send(connection, deferred.take(*texts))[-len(queries) :]
    for query, rows in zip(queries, answers, strict=True):
        names, converters = _columns(query, connection.dialect)
        named = [dict(zip(names, row, strict=True)) for row in rows]
        for name, convert in converters.items():
            for row in named:
                row[name] = convert(row[name])
        yield named


def sqlite_driver(connection: Connection) -> sqlite3.Connection:
    """For a commit's statements, on each of which SQLAlchemy would spend more than SQLite does.

    The transaction must have been begun through `connection`, or that would not commit it.
    """
    return cast(sqlite3.Connection, connection.connection.dbapi_connection)


def flush(connection: Connection, *last: str) -> None:
    """If any statements are deferred, send them, and `last` after them."""
    if (deferred := _deferred(connection)) and deferred.statements:
        _send(connection, deferred.take(*last))


def commit(connection: Connection) -> None:
    flush(connection, "COMMIT")
    connection.commit()  # psycopg sends nothing if the transaction has just ended.


def named_rows(result: Result[Any]) -> list[Row]:
    """Plain dicts, which are much quicker to read than SQLAlchemy's own mappings."""
    names = tuple(result.keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def _deferred(connection: Connection) -> _Deferred | None:
    return connection.get_execution_options().get(_DEFERRED)


def _render(
    connection: Connection, statement: Executable, values: Mapping[str, Any] | Sequence[Row] | None
) -> list[str]:
    texts: list[str] = []
    connection.execute(statement, values, execution_options={_RENDER_INTO: texts}).close()
    return texts


def _send(connection: Connection, text: str) -> list[Sequence[Any]]:
    answers: list[Sequence[Any]] = []
    options = {"no_parameters": True, _ANSWER_INTO: answers}
    connection.exec_driver_sql(text, execution_options=options).close()
    return answers


def _exchange(cursor: Any, text: str) -> list[Sequence[Any]]:
    """Make one round trip, and return the rows of each statement that gives rows."""
    cursor.execute(text)
    answers = []
    while True:
        if cursor.description:
            answers.append(cursor.fetchall())
        if not cursor.nextset():
            return answers


def _fetch_from_sqlite(
    connection: Connection, query: Select[Any], values: Mapping[str, Sequence[str]]
) -> Sequence[Any]:
    text, places = _for_sqlite(query, tuple((name, len(each)) for name, each in values.items()))
    joined = [*chain(*values.values())]
    return sqlite_driver(connection).execute(text, [joined[at] for at in places]).fetchall()


@lru_cache(maxsize=128)
def _for_sqlite(
    query: Select[Any], lengths: tuple[tuple[str, int], ...]
) -> tuple[str, Sequence[int]]:
    """The SQL for lists of these lengths, and for each place in it an index into them, joined."""
    numbers = count()
    stand_ins = {name: list(islice(numbers, length)) for name, length in lengths}
    expanded = _compiled(query).construct_expanded_state(stand_ins)
    return expanded.statement, expanded.positional_parameters


@lru_cache(maxsize=32)
def _compiled(query: Select[Any]) -> SQLCompiler:
    return query.compile(dialect=sqlite.dialect())


@lru_cache(maxsize=32)
def _columns(
    query: Select[Any], dialect: Dialect
) -> tuple[list[str], dict[str, Callable[[Any], Any]]]:
    """The columns' names, and for those that need it, what turns the driver's value into ours."""
    converters = {
        name: column.type.dialect_impl(dialect).result_processor(dialect, None)
        for name, column in query.selected_columns.items()
    }
    return list(converters), {name: each for name, each in converters.items() if each}
