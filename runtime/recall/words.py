"""A full-text index in memory: SQLite's FTS5, ranked by BM25.

Its tokenizer stems English but splits only at spaces and punctuation, so both the indexed texts and
the queries are prepared here first.
"""

import re
import sqlite3
import unicodedata
from collections.abc import Iterable

_TOKENIZER = "porter unicode61 remove_diacritics 2"
_MAX_TERMS = 200

# Kana, Han and Hangul do not mark words off with spaces reliably.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af]+")
_SEPARATORS = re.compile(r"[\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f]+")
# These are common in questions but not in statements, so BM25 would take them for rare words.
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been but by can could d did do does for from had has
        have he her him his how i if in is it its ll m me my of on or our re s she should so t
        that the their them there they this to us ve was we were what when where which who whom
        whose why will with would you your 的 了 吗 呢 是 我 你 他 她 什 么 怎 哪 多少""",
    )
)


class WordIndex:
    """Its methods block, so call them on a thread, one at a time."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(
            f"CREATE VIRTUAL TABLE w USING fts5(t, content='', tokenize='{_TOKENIZER}')"
        )

    def add(self, texts: Iterable[tuple[int, str]]) -> None:
        self._write("INSERT INTO w (rowid, t) VALUES (?, ?)", texts)

    def remove(self, texts: Iterable[tuple[int, str]]) -> None:
        """The table does not store the texts, so FTS5 needs each one again to remove its words."""
        self._write("INSERT INTO w (w, rowid, t) VALUES ('delete', ?, ?)", texts)

    def _write(self, statement: str, texts: Iterable[tuple[int, str]]) -> None:
        with self._db:
            self._db.executemany(statement, [(rowid, _add_spaces(text)) for rowid, text in texts])

    def scores(self, question: str) -> dict[int, float]:
        """Score each text that shares a word with `question`, by rowid. Higher is better."""
        if not (query := _to_query(question)):
            return {}
        return dict(self._db.execute("SELECT rowid, -rank FROM w WHERE w MATCH ?", [query]))

    def close(self) -> None:
        self._db.close()


def _characters_and_pairs(found: re.Match[str]) -> str:
    run = found[0]
    return f" {' '.join(run)} {' '.join(run[at : at + 2] for at in range(len(run) - 1))} "


def _add_spaces(text: str) -> str:
    """In a script with no spaces, make each character and each pair of them a word."""
    if not text.isascii():
        text = _UNSPACED.sub(_characters_and_pairs, unicodedata.normalize("NFKC", text))
    return text.replace("\0", " ")


def _is_stop_word(word: str) -> bool:
    return word in _STOP_WORDS or (not word.isascii() and _STOP_WORDS.issuperset(word))


def _to_query(text: str) -> str:
    """Build a query for any of the words. Each is quoted, so none is read as FTS5 syntax."""
    # In a long text, the question is usually at the start or at the end.
    text = text if len(text) <= 4000 else f"{text[:2000]} {text[-2000:]}"
    words = list(dict.fromkeys(filter(None, _SEPARATORS.split(_add_spaces(text).lower()))))
    words = [word for word in words if not _is_stop_word(word)] or words
    if len(words) > _MAX_TERMS:
        words = words[: _MAX_TERMS // 2] + words[-_MAX_TERMS // 2 :]
    return " OR ".join(f'"{word}"' for word in words)
