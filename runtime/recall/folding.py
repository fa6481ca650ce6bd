"""Split a text into words, spelt so that case and accents make no difference."""

import unicodedata

import regex
from anyascii import anyascii

# Accents are the marks that all scripts share, and the points of scripts that are usually written
# without them. Other marks, such as Indic vowel signs and the voicing of kana, tell words apart.
# Tatweel and invisible characters go too, except the zero-width space and non-joiner.
_IGNORED = regex.compile(
    r"[[\p{M}&&[\p{sc=Inherited}\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Samaritan}"
    r"\p{sc=Mandaic}\p{sc=Cyrillic}\p{sc=Greek}\p{sc=Coptic}]--[\u3099\u309a]]"
    r"[\p{Default_Ignorable_Code_Point}--[\u200b\u200c]]\u0640]+"
    # The non-joiner divides words in the Arabic script. Elsewhere it only shapes letters.
    r"|(?<!\p{sc=Arabic})\u200c",
    regex.VERSION1,
)
# Letters such as ł and ø, which Unicode does not split into a base and an accent.
_OTHER_LATIN = regex.compile(r"[\p{sc=Latin}--\p{ASCII}]+", regex.VERSION1)
_WORD = regex.compile(r"[\p{L}\p{N}\p{Co}][\p{L}\p{N}\p{Co}\p{M}]*")
# Kana, Han and Hangul do not mark words off with spaces reliably.
_UNSPACED = regex.compile(
    r"[\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af]+"
)


def fold(text: str) -> str:
    """Remove case and accents. Every script keeps its own letters."""
    if text.isascii():
        return text.lower()
    text = _IGNORED.sub("", unicodedata.normalize("NFKD", text)).casefold()
    text = _OTHER_LATIN.sub(lambda found: anyascii(found[0]).lower(), text)
    return unicodedata.normalize("NFC", text)


def words_of(folded: str) -> list[str]:
    """In a script with no spaces, each character and each pair of them is a word."""
    return _WORD.findall(_UNSPACED.sub(_characters_and_pairs, folded))


def pieces_of(text: str) -> list[str]:
    """Return the words as they are written. In a script with no spaces, each character is one."""
    return _WORD.findall(_UNSPACED.sub(lambda found: f" {' '.join(found[0])} ", text))


def _characters_and_pairs(found: regex.Match[str]) -> str:
    """Interleave them, so that the words of any part of a run are consecutive, like a phrase."""
    run = found[0]
    return f" {run[0]} " + "".join(
        f"{run[at - 1 : at + 1]} {run[at]} " for at in range(1, len(run))
    )
