"""A full-text index in memory: SQLite's FTS5, with BM25. Its methods block."""

import sqlite3
from collections.abc import Iterable

from runtime.recall.terms import TOKENIZER, spaced, to_query


class WordIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(
            f"CREATE VIRTUAL TABLE w USING fts5(t, content='', tokenize='{TOKENIZER}')"
        )

    def add(self, texts: Iterable[tuple[int, str]]) -> None:
        self._write("INSERT INTO w (rowid, t) VALUES (?, ?)", texts)

    def remove(self, texts: Iterable[tuple[int, str]]) -> None:
        """The table keeps no text, so it needs each one again."""
        self._write("INSERT INTO w (w, rowid, t) VALUES ('delete', ?, ?)", texts)

    def _write(self, statement: str, texts: Iterable[tuple[int, str]]) -> None:
        with self._db:
            self._db.executemany(statement, [(place, spaced(text)) for place, text in texts])

    def scores(self, question: str) -> dict[int, float]:
        """The places of the texts that share a word with `question`. Higher is better."""
        if not (query := to_query(question)):
            return {}
        return dict(self._db.execute("SELECT rowid, -rank FROM w WHERE w MATCH ?", [query]))

    def close(self) -> None:
        self._db.close()
