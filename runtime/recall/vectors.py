"""Vectors in memory, compared by sqlite-vec. Its methods block.

Through apsw, since many builds of Python's sqlite3 cannot load an extension. That is a second copy
of SQLite, and two copies must never open one file.
"""

from collections.abc import Iterable

import apsw
import sqlite_vec  # type: ignore[import-untyped]


class VectorIndex:
    def __init__(self) -> None:
        self._db = apsw.Connection(":memory:")
        self._db.enable_load_extension(True)
        self._db.load_extension(sqlite_vec.loadable_path())
        self._db.enable_load_extension(False)
        # No vec0 table: fusion needs every score, and that gives only the nearest few.
        self._db.execute("PRAGMA page_size = 8192")
        self._db.execute("CREATE TABLE v (place INTEGER PRIMARY KEY, vector BLOB)")
        self.bytes = 0

    def add(self, vectors: Iterable[tuple[int, bytes]]) -> None:
        self._write("INSERT OR REPLACE INTO v VALUES (?, ?)", vectors)

    def remove(self, places: Iterable[int]) -> None:
        self._write("DELETE FROM v WHERE place = ?", [(place,) for place in places])

    def _write(self, statement: str, rows: Iterable[tuple[int | bytes, ...]]) -> None:
        with self._db:
            self._db.executemany(statement, list(rows))
        self.bytes = 8192 * self._db.pragma("page_count")

    def scores(self, question: bytes) -> dict[int, float]:
        """Cosines. A vector of zeros has none, nor has one of another length."""
        rows = self._db.execute(
            "SELECT place, 1 - vec_distance_cosine(vector, ?1) FROM v"
            " WHERE length(vector) = length(?1)",
            [question],
        )
        return {place: cosine for place, cosine in rows if cosine is not None and abs(cosine) < 2}

    def close(self) -> None:
        self._db.close()
