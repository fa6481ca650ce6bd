"""Prepare text for SQLite's full-text tokenizer, which stems English but needs spaces."""

import re
import unicodedata

TOKENIZER = "porter unicode61 remove_diacritics 2"
MAX_TERMS = 200

# Kana, Han and Hangul.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af]+")
_SEPARATORS = re.compile(r"[\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f]+")
# Questions are full of these, and statements are not, so they would pass for rare words.
_FILLER = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been but by can could d did do does for from had has
        have he her him his how i if in is it its ll m me my of on or our re s she should so t
        that the their them there they this to us ve was we were what when where which who whom
        whose why will with would you your 的 了 吗 呢 是 我 你 他 她 什 么 怎 哪 多少""",
    )
)


def _characters_and_pairs(found: re.Match[str]) -> str:
    run = found[0]
    return f" {' '.join(run)} {' '.join(run[at : at + 2] for at in range(len(run) - 1))} "


def spaced(text: str) -> str:
    """In a script with no spaces, make each character and each pair of them a word."""
    if not text.isascii():
        text = _UNSPACED.sub(_characters_and_pairs, unicodedata.normalize("NFKC", text))
    return text.replace("\0", " ")


def _is_filler(word: str) -> bool:
    return word in _FILLER or (not word.isascii() and _FILLER.issuperset(word))


def to_query(text: str) -> str:
    """Match any of the words. Each is quoted and holds no quote, so none is read as syntax."""
    # Of a long text, the start and the end are where the question is.
    text = text if len(text) <= 4000 else f"{text[:2000]} {text[-2000:]}"
    words = list(dict.fromkeys(filter(None, _SEPARATORS.split(spaced(text).lower()))))
    words = [word for word in words if not _is_filler(word)] or words
    if len(words) > MAX_TERMS:
        words = words[: MAX_TERMS // 2] + words[-MAX_TERMS // 2 :]
    return " OR ".join(f'"{word}"' for word in words)
