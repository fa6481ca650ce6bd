"""Gate 5: which of the clean turns are sent."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.memory.cleaning import CleanTurn
from runtime.values.errors import InvalidInputError


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """Send at most the last `size` messages, the question included. Turns are never split."""

    size: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise InvalidInputError("The size of a SlidingWindow must be an int of 1 or more.")

    @property
    def reach(self) -> int:
        """How many earlier messages can matter to a prompt."""
        return self.size

    def select(self, turns: Sequence[CleanTurn]) -> Sequence[CleanTurn]:
        room, start = self.size - 1, len(turns)
        while start and (room := room - len(turns[start - 1].messages)) >= 0:
            start -= 1
        return turns[start:]
