"""A reply while it arrives."""

from collections.abc import Callable

from runtime.errors import too_long
from runtime.validation import mend_surrogates, utf8_size
from runtime.values.model import Sink


class Allowance:
    """The bytes that all parts of one reply may hold together."""

    __slots__ = ("_max_bytes", "used")

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.used = 0

    def spend(self, size: int) -> None:
        self.used += size
        if self.used > self._max_bytes:
            raise too_long(self._max_bytes)


class Strand:
    """Text that comes in deltas, and is passed on as valid Unicode."""

    __slots__ = ("_allowance", "_emit", "_half", "_pieces")

    def __init__(self, emit: Callable[[str], None], allowance: Allowance) -> None:
        self._emit = emit
        self._allowance = allowance
        self._pieces: list[str] = []
        self._half = ""  # The first half of a surrogate pair, waiting for the second.

    def add(self, piece: str) -> None:
        if piece.isascii() and not self._half:
            size = len(piece)
        else:
            piece, self._half = self._half + piece, ""
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half = piece[:-1], piece[-1]
            piece = mend_surrogates(piece)
            size = utf8_size(piece)
        if size:
            self._allowance.spend(size)
            self._pieces.append(piece)
            self._emit(piece)

    def finish(self) -> str:
        if self._half:
            self._half = ""
            self.add("\ufffd")
        return "".join(self._pieces)


class Draft:
    """The text and reasoning of one reply, which go to the sink as they come."""

    __slots__ = ("allowance", "reasoning", "text")

    def __init__(self, sink: Sink) -> None:
        self.allowance = Allowance(sink.max_bytes)
        self.text = Strand(sink.text, self.allowance)
        self.reasoning = Strand(sink.reasoning, self.allowance)
