"""Pass rows to and from the database by the names of their columns."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Self

from sqlalchemy import Connection, Delete, Insert, Table, Update, bindparam
from sqlalchemy.dialects import sqlite

from runtime.storage.base import MAX_COMMIT_BYTES, ROW_BYTES
from runtime.storage.encoding import Row
from runtime.storage.sql import pipeline

# The columns that can hold much.
_LARGE = ("text", "parts", "metadata", "options", "data", "reminders")


class Statement:
    """A statement that is run for many rows at once. On a server it is deferred: see `pipeline.py`.

    `columns` maps each of its parameters to the column of a row that supplies the value. A row
    must have `width` columns, so that a field which has no column yet is not dropped in silence.
    """

    def __init__(
        self, statement: Insert | Update | Delete, columns: Mapping[str, str], width: int
    ) -> None:
        self._width = width
        self._statement = statement
        self._columns = columns.items()
        self._large = [name for name in _LARGE if name in columns.values()]
        compiled = statement.compile(dialect=sqlite.dialect(), column_keys=list(columns))
        self._sqlite_text = compiled.string
        self._sqlite_order = itemgetter(*(columns[name] for name in compiled.positiontup or ()))

    @classmethod
    def insert(cls, table: Table) -> Self:
        given = {each.name: each.name for each in table.c if each is not table.autoincrement_column}
        return cls(table.insert().inline(), given, len(given))

    @classmethod
    def update(cls, table: Table, unchanged: str = "") -> Self:
        """Find each row by its primary key, and set its other columns except `unchanged`."""
        match = (each == bindparam(f"_{each.name}") for each in table.primary_key)
        columns = {
            f"_{each.name}" if each.primary_key else each.name: each.name
            for each in table.c
            if each.name != unchanged
        }
        return cls(table.update().where(*match), columns, len(table.c))

    def run(self, connection: Connection, rows: Iterable[Row]) -> None:
        """Send the rows in parts, since drivers copy a request many times over as they build it."""
        part: list[Row] = []
        size = 0
        for row in rows:
            part.append(row)
            size += ROW_BYTES
            for name in self._large:
                size += len(row[name] or "")
            if size > MAX_COMMIT_BYTES:
                self._send(connection, part)
                part, size = [], 0
        if part:
            self._send(connection, part)

    def _send(self, connection: Connection, rows: Sequence[Row]) -> None:
        if set(map(len, rows)) != {self._width}:
            raise ValueError(f"Each row needs {self._width} values: {self._sqlite_text}")
        if connection.dialect.name == "sqlite":
            # Its driver takes our values as they are, and binding by name costs as much as writing.
            driver = pipeline.sqlite_driver(connection)
            driver.executemany(self._sqlite_text, map(self._sqlite_order, rows))
        else:
            values = [{name: row[column] for name, column in self._columns} for row in rows]
            pipeline.defer(connection, self._statement, values)
