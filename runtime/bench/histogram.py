"""Percentiles in bounded memory."""

import math
from collections import defaultdict

from runtime.bench.results import PERCENTILES, Distribution

_SMALLEST = 1e-6
_BUCKETS_PER_E = 100  # So each is 1% wide.


class Histogram:
    """Seconds. A percentile is never below the true one, and at most about 1% above it."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, int] = defaultdict(int)
        self._largest = 0.0

    def add(self, seconds: float) -> None:
        if seconds > self._largest:
            self._largest = seconds
        self._buckets[math.ceil(math.log(max(seconds, _SMALLEST)) * _BUCKETS_PER_E)] += 1

    def merge(self, other: "Histogram") -> None:
        self._largest = max(self._largest, other._largest)
        for bucket, count in other._buckets.items():
            self._buckets[bucket] += count

    @property
    def count(self) -> int:
        return sum(self._buckets.values())

    def percentile(self, rank: float) -> float | None:
        left = math.ceil(round(self.count * rank / 100, 6))
        for bucket, count in sorted(self._buckets.items()):
            left -= count
            if left <= 0:
                return min(math.exp(bucket / _BUCKETS_PER_E), self._largest)
        return None

    def spread(self) -> Distribution:
        found = {rank: self.percentile(float(rank)) or 0 for rank in PERCENTILES}
        return Distribution(count=self.count, percentiles=found)
