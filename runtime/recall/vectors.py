"""Vectors in memory, compared by sqlite-vec. Its methods block.

This uses apsw, because many builds of Python's sqlite3 cannot load an extension. apsw brings a
second copy of SQLite, and two copies must never open the same file, so keep this in memory.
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
        # A vec0 table would give only the nearest few, and ranking needs every score.
        self._db.execute("PRAGMA page_size = 8192")
        self._db.execute("CREATE TABLE v (vector BLOB)")
        self.bytes = 0

    def add(self, vectors: Iterable[tuple[int, bytes]]) -> None:
        self._write("INSERT OR REPLACE INTO v (rowid, vector) VALUES (?, ?)", vectors)

    def remove(self, rowids: Iterable[int]) -> None:
        self._write("DELETE FROM v WHERE rowid = ?", [(rowid,) for rowid in rowids])

    def _write(self, statement: str, rows: Iterable[tuple[int | bytes, ...]]) -> None:
        with self._db:
            self._db.executemany(statement, list(rows))
        self.bytes = 8192 * self._db.pragma("page_count")

    def scores(self, question: bytes) -> dict[int, float]:
        """Return the cosines by rowid, leaving out vectors of zeros or of another length."""
        rows = self._db.execute(
            "SELECT rowid, 1 - vec_distance_cosine(vector, ?1) FROM v"
            " WHERE length(vector) = length(?1)",
            [question],
        )
        return {rowid: cosine for rowid, cosine in rows if cosine is not None and abs(cosine) < 2}

    def close(self) -> None:
        self._db.close()
