"""Turn scores into a ranking. Passages are named by rowid, and neighbours have consecutive ones."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from runtime.memory.recall import Found

# An answer seldom repeats the words of its question, but it stands beside a message that does.
# So a match gives these shares of its score to the passages at these distances.
_NEIGHBOUR_SHARES = {-2: 0.25, -1: 0.5, 1: 0.5, 2: 0.25}
MAX_HITS = 200


def with_neighbours(scores: Mapping[int, float]) -> list[tuple[int, float, bool]]:
    """Return (rowid, score, whether most of that score came from a neighbour), best first."""
    # The later of two equal matches is more likely to be still true.
    hits = dict(heapq.nlargest(MAX_HITS, scores.items(), key=lambda hit: (hit[1], hit[0])))
    bonuses: defaultdict[int, float] = defaultdict(float)
    for rowid, score in hits.items():
        for step, share in _NEIGHBOUR_SHARES.items():
            bonuses[rowid + step] = max(bonuses[rowid + step], share * score)
    ranked = [
        (rowid, hits.get(rowid, 0) + bonuses[rowid], bonuses[rowid] > hits.get(rowid, 0))
        for rowid in hits.keys() | bonuses.keys()
    ]
    return sorted(ranked, key=lambda each: (each[1], each[0]), reverse=True)


def shortlist(ranked: Iterable[Found], max_chars: int) -> list[Found]:
    """Keep the best, enough to fill `max_chars` twice. Each may cost a read of its session."""
    kept: dict[str, Found] = {}
    room = 2 * max_chars
    for found in ranked:
        if room <= 0:
            break
        if (size := len(found.passage.line)) < max_chars and found.passage.text not in kept:
            kept[found.passage.text] = found
            room -= size
    return list(kept.values())


def fuse(
    words: Mapping[int, float], cosines: Mapping[int, float]
) -> tuple[dict[int, float], set[int]]:
    """Sum the standardized scores. Also return the rowids that meaning scored above words.

    A passage that shares no word scores 0 for words, and one with no vector is average in meaning.
    """
    if not cosines:
        return dict(words), set()
    rowids = words.keys() | cosines.keys()
    _, word_spread = _mean_and_spread([words.get(rowid, 0.0) for rowid in rowids])
    word_spread = word_spread or max(words.values(), default=0.0) or 1.0
    mean, spread = _mean_and_spread(cosines.values())
    scores, by_meaning = {}, set()
    for rowid in rowids:
        by_words = words.get(rowid, 0.0) / word_spread
        similarity = (cosines.get(rowid, mean) - mean) / spread if spread else 0.0
        if rowid in words or similarity >= 0:
            scores[rowid] = max(by_words + similarity, 0.0)
            if similarity >= by_words:
                by_meaning.add(rowid)
    return scores, by_meaning


def _mean_and_spread(scores: Collection[float]) -> tuple[float, float]:
    mean = math.fsum(scores) / len(scores)
    if min(scores) == max(scores):  # Otherwise a rounding error would count as a spread.
        return mean, 0.0
    return mean, math.sqrt(math.fsum((each - mean) ** 2 for each in scores) / len(scores))
