"""A full-text index in memory: SQLite's FTS5, ranked by BM25.

FTS5 only stems English here. `folding.py` prepares both the indexed texts and the queries.

Scoring a match costs far more than finding it, so a search scores a bounded number of texts. While
the matches are few it scores them all. Otherwise it scores those that can be expected to rank best:
the texts with the question's rarest words, and those that have several of its common words.

Each statement takes and returns its rows as one JSON value. Python's sqlite3 gives up the GIL for
every row, and beside a busy thread it can take 5 ms to get it back.
"""

import json
import re
import sqlite3
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import accumulate

from runtime.recall.folding import fold, pieces_of, words_of

MAX_SCORED = 1000
_MAX_TERMS = 200
# BM25 counts all the matches of each word that it is given, so it gets only a few common ones.
_MAX_COMMON_TERMS = 6
_MAX_PHRASE_WORDS = 64
_MAX_NUMBERS = 4
_NUMBER = re.compile(r"\b\d+(?:[-.,:/]\d+)+")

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

    def __init__(self, text_of: Callable[[int], str]) -> None:
        self._text_of = text_of
        self._size = 0
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(
            "CREATE VIRTUAL TABLE w USING fts5(t, content='', tokenize='porter ascii')"
        )

    def add(self, texts: Iterable[tuple[int, str]]) -> None:
        self._size += self._write("INSERT INTO w (rowid, t) SELECT", texts)

    def remove(self, texts: Iterable[tuple[int, str]]) -> None:
        """The table does not store the texts, so FTS5 needs each one again to remove its words."""
        self._size -= self._write("INSERT INTO w (w, rowid, t) SELECT 'delete',", texts)

    def _write(self, insert: str, texts: Iterable[tuple[int, str]]) -> int:
        rows = {rowid: _prepare(text) for rowid, text in texts}
        with self._db:
            self._db.execute(
                f"{insert} CAST(key AS INTEGER), value FROM json_each(?)",
                [json.dumps(rows, ensure_ascii=False)],
            )
        return len(rows)

    def scores(self, question: str, wanted: int) -> dict[int, float]:
        """Score the texts that share a word with `question`, by rowid. Higher is better.

        Where there are more than `wanted` of them, the unpromising ones may be left out.
        """
        # In a long text, the question is usually at the start or at the end.
        if len(question) > 4000:
            question = f"{question[:2000]} {question[-2000:]}"
        folded = fold(question)
        words, most = words_of(folded), min(max(MAX_SCORED, wanted), self._size + 1)
        if not words:
            return {}
        scores = self._score_terms(_terms(folded, words), wanted, most)
        # A number such as 12.50 is a phrase too, wherever it stands in the question.
        for phrase in dict.fromkeys([*_NUMBER.findall(folded)[:_MAX_NUMBERS], folded]):
            if scores and 1 < len(parts := words_of(phrase)) <= _MAX_PHRASE_WORDS:
                self._put_phrase_first(scores, phrase, parts, most)
        return scores

    def _score_terms(self, terms: list[str], wanted: int, most: int) -> dict[int, float]:
        if self._size <= most:
            return self._score(_any(terms), most)
        counts = self._counts(terms, 2 * most)
        terms = sorted(filter(counts.get, terms), key=counts.__getitem__)
        split = bisect_right(list(accumulate(counts[term] for term in terms)), most)
        rare, common = terms[:split], terms[split : split + _MAX_COMMON_TERMS]
        scores = self._score(_any(rare), most) if rare else {}
        if not common:
            return scores

        def add(query: str, limit: int) -> None:
            # A query scores only the words that it names, so a text's highest score is its truest.
            for rowid, score in self._score(query, limit).items():
                scores[rowid] = max(score, scores.get(rowid, 0.0))

        if rare:
            add(f"{_any(rare)} AND {_any(common)}", most)
        if len(common) > 2:
            add(" AND ".join(common), wanted)
        if len(common) > 1:
            add(f"{common[0]} AND {_any(common[1:])}", most // 2)
        for query in dict.fromkeys((_any(common[:1]), _any(terms[split:]))):
            if len(scores) < wanted:
                add(query, most)
        return scores

    def _put_phrase_first(
        self, scores: dict[int, float], folded: str, words: list[str], most: int
    ) -> None:
        """Lift the texts with the words in a row above the rest, and exact copies above those."""
        (found,) = self._db.execute(
            "SELECT json_group_array(rowid)"
            " FROM (SELECT rowid FROM w WHERE w MATCH ? ORDER BY rowid DESC LIMIT ?)",
            [_phrase(words), most],
        ).fetchone()
        best, exact = max(scores.values()), " ".join(folded.split())
        for rowid in json.loads(found):
            is_exact = exact in " ".join(fold(self._text_of(rowid)).split())
            scores[rowid] = scores.get(rowid, best / 2) + (2 * best if is_exact else best)

    def _score(self, query: str, limit: int) -> dict[int, float]:
        """Score the last `limit` matches. Within a session, those are the latest."""
        (found,) = self._db.execute(
            "SELECT json_group_array(json_array(rowid, score)) FROM"
            " (SELECT rowid, -rank AS score FROM w WHERE w MATCH ? ORDER BY rowid DESC LIMIT ?)",
            [query, limit],
        ).fetchone()
        return dict(json.loads(found))

    def _counts(self, terms: Sequence[str], limit: int) -> dict[str, int]:
        """Count the texts that have each term, but no further than `limit`."""
        (found,) = self._db.execute(
            "SELECT json_group_object(value,"
            " (SELECT count(*) FROM (SELECT 1 FROM w WHERE w MATCH value LIMIT ?)))"
            " FROM json_each(?)",
            [limit, json.dumps(terms, ensure_ascii=False)],
        ).fetchone()
        return dict(json.loads(found))

    def close(self) -> None:
        self._db.close()


def matches_in(texts: Sequence[str], query: str) -> list[tuple[str, ...]]:
    """Return the words of each text that a search for `query` takes for its own."""
    pieces = [dict.fromkeys(pieces_of(text)) for text in texts]
    words = list({word for each in pieces for word in each})
    with closing(WordIndex(words.__getitem__)) as index:
        index.add(enumerate(words))
        found = {words[at] for at in index.scores(query, len(words))}
    return [tuple(word for word in each if word in found) for each in pieces]


def _prepare(text: str) -> str:
    """FTS5 folds and splits ASCII by itself, and takes any other character for a letter."""
    return text.replace("\0", " ") if text.isascii() else " ".join(words_of(fold(text)))


def _is_stop_word(word: str) -> bool:
    return word in _STOP_WORDS or (not word.isascii() and _STOP_WORDS.issuperset(word))


def _terms(folded: str, words: list[str]) -> list[str]:
    """Return the words worth searching for. One such as self-care also counts as a phrase."""
    terms = [_phrase([word]) for word in [w for w in words if not _is_stop_word(w)] or words]
    for compound in filter(str.isascii, folded.split()):
        parts = words_of(compound)
        if 1 < len(parts) <= _MAX_PHRASE_WORDS and not any(map(_is_stop_word, parts)):
            terms.append(_phrase(parts))
    terms = list(dict.fromkeys(terms))
    if len(terms) > _MAX_TERMS:
        return terms[: _MAX_TERMS // 2] + terms[-_MAX_TERMS // 2 :]
    return terms


def _phrase(words: Sequence[str]) -> str:
    """Quote the words, so that none is read as FTS5 syntax."""
    return f'"{" ".join(words)}"'


def _any(terms: Sequence[str]) -> str:
    return f"({' OR '.join(terms)})"
