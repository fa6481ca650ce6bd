"""Which turns of a session have been replaced.

A replacing turn takes the next number, and stands in place of an earlier turn and all after it. So
the replaced turns form spans, and each span ends just before the turn that stands in its place.
A turn that is not replaced is *live*. A replaced turn never becomes live again.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

# The spans are in the session's row, which every commit reads and writes.
MAX_SPANS = 2000


class Replaced(NamedTuple):
    # In rising order: for each span its first turn, and then the live turn that follows it.
    bounds: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def by(self, number: int) -> int | None:
        """The live turn that stands in place of that turn, or None if it is live itself."""
        at = bisect_right(self.bounds, number)
        return self.bounds[at] if at % 2 else None

    def add(self, first: int, by: int) -> "Replaced":
        """Let the new turn `by` replace turn `first` and all after it."""
        at = bisect_left(self.bounds, first)
        # If `first` is inside a span or just after one, that span grows.
        return Replaced((*self.bounds[:at], by) if at % 2 else (*self.bounds[:at], first, by))

    def through(self, last: int) -> "Replaced":
        """Only the turns up to `last`. Two of these are equal if the same turns are replaced."""
        at = bisect_right(self.bounds, last)
        return Replaced((*self.bounds[:at], last + 1) if at % 2 else self.bounds[:at])

    def live(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The first and last of each stretch of live turns, from `first` to `last`."""
        first = self.by(first) or first
        for at in range(bisect_right(self.bounds, first), len(self.bounds), 2):
            if self.bounds[at] > last:
                break
            yield first, self.bounds[at] - 1
            first = self.bounds[at + 1]
        if first <= last:
            yield first, last

    def since(self, earlier: "Replaced") -> Iterator[tuple[int, int]]:
        """The stretches of turns that are replaced here, and were live in `earlier`."""
        for first, by in zip(self.bounds[::2], self.bounds[1::2], strict=True):
            yield from earlier.live(first, by - 1)

    def start_of_last(self, count: int, last: int) -> int:
        """Where to begin, so that up to turn `last` there are `count` live turns, or else all."""
        at = bisect_right(self.bounds, last)
        if at % 2:
            at, last = at - 1, self.bounds[at - 1] - 1
        while at and last - self.bounds[at - 1] + 1 < count:
            count -= last - self.bounds[at - 1] + 1
            at, last = at - 2, self.bounds[at - 2] - 1
        return max(last - count + 1, 1)


NONE_REPLACED = Replaced()
