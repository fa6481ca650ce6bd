"""From scores to an order. A place is a number, and neighbouring passages have consecutive ones."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Mapping

# An answer seldom repeats the words of its question, but it stands beside a message that does.
_LIFT = {-2: 0.25, -1: 0.5, 1: 0.5, 2: 0.25}
_HITS = 200


def with_neighbours(scores: Mapping[int, float]) -> list[tuple[int, float, bool]]:
    """Return each place, its score, and whether it owes more to its neighbours than to itself."""
    # The later of two equal matches is more likely to be still true.
    hits = dict(heapq.nlargest(_HITS, scores.items(), key=lambda hit: (hit[1], hit[0])))
    lifts: defaultdict[int, float] = defaultdict(float)
    for place, score in hits.items():
        for step, share in _LIFT.items():
            lifts[place + step] = max(lifts[place + step], share * score)
    ranked = [
        (place, hits.get(place, 0) + lifts[place], lifts[place] > hits.get(place, 0))
        for place in hits.keys() | lifts.keys()
    ]
    return sorted(ranked, key=lambda each: (each[1], each[0]), reverse=True)


def fuse(
    words: Mapping[int, float], cosines: Mapping[int, float]
) -> tuple[dict[int, float], set[int]]:
    """Sum the standardized scores. Also return the places that owe more to meaning than to words.

    A passage that shares no word scores 0 for words, and one with no vector is average in meaning.
    """
    if not cosines:
        return dict(words), set()
    places = words.keys() | cosines.keys()
    _, word_spread = _mean_and_spread([words.get(place, 0.0) for place in places])
    word_spread = word_spread or max(words.values(), default=0.0) or 1.0
    mean, spread = _mean_and_spread(cosines.values())
    scores, by_meaning = {}, set()
    for place in places:
        by_words = words.get(place, 0.0) / word_spread
        alike = (cosines.get(place, mean) - mean) / spread if spread else 0.0
        if place in words or alike >= 0:
            scores[place] = max(by_words + alike, 0.0)
            if alike >= by_words:
                by_meaning.add(place)
    return scores, by_meaning


def _mean_and_spread(scores: Collection[float]) -> tuple[float, float]:
    mean = math.fsum(scores) / len(scores)
    if min(scores) == max(scores):  # Rounding would pass for a spread.
        return mean, 0.0
    return mean, math.sqrt(math.fsum((each - mean) ** 2 for each in scores) / len(scores))
