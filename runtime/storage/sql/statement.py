"""A statement that is run for many rows at once."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Self

from sqlalchemy import Connection, Delete, Insert, Table, Update, bindparam
from sqlalchemy.dialects import sqlite

from runtime.storage.encoding import Row


class Statement:
    """`names` are the parameters in a row's order. The one named `but` is not sent."""

    def __init__(
        self, statement: Insert | Update | Delete, names: Sequence[str], but: str = ""
    ) -> None:
        places = {name: place for place, name in enumerate(names) if name != but}
        self._width = len(names)
        self._statement = statement
        self._places = places.items()
        compiled = statement.compile(dialect=sqlite.dialect(), column_keys=list(places))
        self._sqlite_text = compiled.string
        self._sqlite_order = itemgetter(*(places[name] for name in compiled.positiontup or ()))

    @classmethod
    def insert(cls, table: Table) -> Self:
        given = [each.name for each in table.c if each is not table.autoincrement_column]
        return cls(table.insert(), given)

    @classmethod
    def update(cls, table: Table, but: str = "") -> Self:
        match = (each == bindparam(f"_{each.name}") for each in table.primary_key)
        names = [f"_{each.name}" if each.primary_key else each.name for each in table.c]
        return cls(table.update().where(*match), names, but)

    def run(self, connection: Connection, rows: Sequence[Row]) -> None:
        if not rows:
            return
        if set(map(len, rows)) != {self._width}:
            raise ValueError(f"Each row needs {self._width} values: {self._sqlite_text}")
        if connection.dialect.name == "sqlite":
            # Its driver takes our values as they are, and binding by name costs as much as writing.
            connection.exec_driver_sql(self._sqlite_text, list(map(self._sqlite_order, rows)))
        else:
            values = [{name: row[place] for name, place in self._places} for row in rows]
            connection.execute(self._statement, values)
