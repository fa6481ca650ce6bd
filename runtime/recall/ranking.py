"""From scores to an order. A place is a number, and neighbouring passages have consecutive ones."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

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
