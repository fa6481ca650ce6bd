"""A priority queue whose items can be moved and removed, which `heapq` alone cannot do."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Heap(Generic[T]):
    """Orders items by lowest key. Among equal keys, the one that was set first comes first."""

    __slots__ = ("_entries", "_items", "_serial", "_serials")

    def __init__(self) -> None:
        # An entry refers to its item by a serial number. A removed item leaves its entry behind for
        # a while, and that entry must not keep the item alive.
        self._entries: list[tuple[float, int]] = []
        self._items: dict[int, T] = {}
        self._serials: dict[T, int] = {}
        self._serial = count()

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, item: T) -> bool:
        return item in self._serials

    def set(self, item: T, key: float) -> None:
        """Add the item, or move it to a new key."""
        self.discard(item)
        serial = self._serials[item] = next(self._serial)
        self._items[serial] = item
        heappush(self._entries, (key, serial))

    def discard(self, item: T) -> None:
        """Remove the item if it is present."""
        serial = self._serials.pop(item, None)
        if serial is None:
            return
        del self._items[serial]
        if len(self._entries) > 2 * len(self._items) + 16:
            self._entries = [entry for entry in self._entries if entry[1] in self._items]
            heapify(self._entries)

    def lowest_key(self) -> float:
        """Return the first item's key, or infinity if the heap is empty."""
        return self._top()[0] if self._items else inf

    def first(self) -> T:
        """Return the first item. The heap must not be empty."""
        return self._items[self._top()[1]]

    def pop(self) -> T:
        """Remove and return the first item."""
        item = self.first()
        self.discard(item)
        return item

    def _top(self) -> tuple[float, int]:
        while self._entries[0][1] not in self._items:
            heappop(self._entries)
        return self._entries[0]
