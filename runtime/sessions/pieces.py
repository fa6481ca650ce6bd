"""A reply that is not stored yet, cut into pieces that say where they belong."""

from typing import NamedTuple

from runtime.sessions.log import Begin, Thought, TurnLog


class Piece(NamedTuple):
    """`offset` and `reasoning` count the message's characters of each kind before this piece."""

    attempt: int
    message: int
    offset: int
    reasoning: int
    is_thought: bool = False
    text: str = ""


class Cutter:
    """Reads a log from the start of its latest message."""

    def __init__(self, log: TurnLog) -> None:
        self._items = items = log.items
        backwards = range(len(items) - 1, -1, -1)
        self._index = next((at for at in backwards if isinstance(items[at], Begin)), 0)
        self._next = Piece(0, 0, 0, 0)

    @property
    def behind(self) -> bool:
        return self._index < len(self._items)

    def cut(self) -> tuple[list[Piece], bool]:
        """Return the new pieces, and whether storage may have more.

        With nothing new there is one empty piece, which shows a reader whether it missed any.
        """
        pieces, stored = [], False
        for item in self._items[self._index :]:
            at = self._next
            if isinstance(item, str):
                pieces.append(at._replace(text=item))
                self._next = at._replace(offset=at.offset + len(item))
            elif isinstance(item, Thought):
                pieces.append(at._replace(is_thought=True, text=item.text))
                self._next = at._replace(reasoning=at.reasoning + len(item.text))
            else:
                stored = True
                if isinstance(item, Begin):
                    self._next = Piece(*item, 0, 0)
        self._index = len(self._items)
        return pieces or [self._next], stored
