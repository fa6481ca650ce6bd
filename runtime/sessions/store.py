"""The part of a conversation that is kept in memory."""

import threading
from collections.abc import Mapping
from dataclasses import fields
from operator import attrgetter
from sys import getsizeof
from typing import NamedTuple, Self

from runtime.errors import WrongThreadError
from runtime.memory.cleaning import shorten
from runtime.storage.base import Reader
from runtime.storage.live_turns import read_live
from runtime.values.messages import PromptMessage, Role, TurnStatus
from runtime.values.progress import past_of
from runtime.values.records import NO_MARKS, Landmark, Marks, MessageRecord, PastTurn, SessionRecord
from runtime.values.replaced import NONE_REPLACED, Replaced

_MAX_PAGE = 1000


class Tail(NamedTuple):
    """What later prompts need of turns `first` to `last`, all of which have ended.

    A turn that has a successor never changes, whichever process writes. So a tail can only be
    short, or wrong in its last turn, and the session's `revision` reveals the second. The one
    exception is a database that has lost commits, which `verify_tail` finds by the `landmark`.

    It holds no replaced turn, and is read again after a replacement.
    """

    session_id: int = -1
    revision: int = 0
    first: int = 1
    last: int = 0
    turns: tuple[PastTurn, ...] = ()
    marks: Marks = NO_MARKS
    landmark: Landmark | None = None
    replaced: Replaced = NONE_REPLACED

    @classmethod
    def empty(cls, session: SessionRecord) -> "Tail":
        return cls(session.id, session.revision, replaced=session.replaced)

    def valid_for(self, session: SessionRecord) -> "Tail":
        """The part of this tail that is still true of `session`."""
        if session.id != self.session_id or session.replaced != self.replaced:
            return Tail.empty(session)
        if session.revision == self.revision:
            return self
        last = max(self.last - 1, 0)
        turns = tuple(turn for turn in self.turns if turn.number <= last)
        first = min(self.first, last + 1)
        return self._replace(revision=session.revision, first=first, last=last, turns=turns)

    def then(self, turn: PastTurn, landmark: Landmark | None) -> Self:
        turns = self.turns if self.replaced.by(turn.number) else (*self.turns, turn)
        return self._replace(last=turn.number, turns=turns, landmark=landmark or self.landmark)


async def verify_tail(storage: Reader, known: Tail, last: int, reach: int) -> tuple[Tail, bool]:
    """Return a tail that agrees with storage, and whether that took a read.

    It reads from the landmark's turn to `last`, which costs one turn more than catching up does.
    """
    nothing = Tail(known.session_id, known.revision, replaced=known.replaced)
    landmark = known.landmark
    if landmark is None or not 0 <= last - landmark.turn <= reach // 2:
        return nothing, False
    # Each revision takes a turn off the tail's end, which can leave a gap before the landmark.
    if landmark.turn > known.last + 1:
        return nothing, False
    stored = await storage.turns(known.session_id, landmark.turn, last)
    rows = stored[0].rows[landmark.seq :] if stored else ()
    if not (rows and isinstance(rows[0], MessageRecord) and Landmark.of_row(rows[0]) == landmark):
        return nothing, True
    live = (past_of(turn) for turn in stored if not known.replaced.by(turn.record.number))
    turns = (*(turn for turn in known.turns if turn.number < landmark.turn), *live)
    first, landmark = min(known.first, landmark.turn), Landmark.of_row(stored[-1].messages[-1])
    return known._replace(first=first, last=last, turns=turns, landmark=landmark), True


async def extend_tail(storage: Reader, known: Tail, last: int, reach: int) -> tuple[Tail, bool]:
    """Return a tail that ends at `last` and gives `reach` messages, and whether it took a read.

    Storage is read backwards, so the cost does not depend on the session's length.
    """
    turns: list[PastTurn] = []
    first, page, read = last + 1, reach // 2 + 1, False
    while first > 1:
        if first - 1 == known.last >= known.first:
            older, first = list(known.turns), known.first
        else:
            start = known.replaced.start_of_last(page, first - 1)
            start = max(start, known.last + 1 if first - 1 > known.last else 1)
            stored = await read_live(storage, known.session_id, known.replaced, start, first - 1)
            if stored and first > last:
                known = known._replace(landmark=Landmark.of_row(stored[-1].messages[-1]))
            older, first = [past_of(turn) for turn in stored], start
            page, read = min(page * 2, _MAX_PAGE), True
        turns, enough = shorten(older + turns, reach)
        if enough:
            first = turns[0].number
            break
    return known._replace(first=first, last=last, turns=tuple(turns)), read


def check_thread(owner: int) -> None:
    if threading.get_ident() != owner:
        raise WrongThreadError(
            "The runtime belongs to the thread that opened it. "
            "From another thread, call it through `rt.portal`."
        )


_Packed = PastTurn | tuple[int, str, str]


# Derived from the classes, so that a field which is added later cannot be dropped by packing.
_beyond_text = attrgetter(*(f.name for f in fields(PromptMessage) if f.name != "text"))
_PLAIN_MESSAGES = [_beyond_text(PromptMessage(role, "")) for role in (Role.USER, Role.ASSISTANT)]
_PLAIN_TURN = PastTurn(0, TurnStatus.COMPLETED, ())[3:]


def _pack(turn: PastTurn) -> _Packed:
    """Keep only the two texts of a turn that has nothing else."""
    messages = turn.messages
    if (
        turn.status is TurnStatus.COMPLETED
        and turn[3:] == _PLAIN_TURN
        and list(map(_beyond_text, messages)) == _PLAIN_MESSAGES
    ):
        return turn.number, messages[0].text, messages[1].text
    return turn


def _unpack(packed: _Packed) -> PastTurn:
    if isinstance(packed, PastTurn):
        return packed
    number, asked, told = packed
    messages = PromptMessage(Role.USER, asked), PromptMessage(Role.ASSISTANT, told)
    return PastTurn(number, TurnStatus.COMPLETED, messages)


def _size_of(value: object) -> int:
    """About the bytes that it holds, whatever fields a message comes to have."""
    if type(value) is str:
        return getsizeof(value)
    if isinstance(value, tuple | list):
        return getsizeof(value) + sum(map(_size_of, value))
    if isinstance(value, Mapping):
        return getsizeof(value) + sum(map(_size_of, value.items()))
    slots = getattr(value, "__dataclass_fields__", ())
    return getsizeof(value) + sum(_size_of(getattr(value, name)) for name in slots) if slots else 0


_PACKED_SIZE = getsizeof((0, "", ""))


class ConversationStore:
    """One session's tail. Only the registry's cache changes it, after storage has committed."""

    __slots__ = ("_packed", "_sizes", "_tail", "_thread")

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._tail = _NOTHING
        # The tail's turns, while the session is idle.
        self._packed: tuple[_Packed, ...] = ()
        # The turns that would not pack, with their sizes, since measuring one is slow.
        self._sizes: tuple[tuple[PastTurn, int], ...] = ()

    def snapshot(self) -> Tail:
        if self._packed:
            return self._tail._replace(turns=tuple(map(_unpack, self._packed)))
        return self._tail

    def pack(self) -> int:
        """Most sessions in memory are idle, and most turns are just two texts. Return the bytes."""
        if self._tail.turns:
            self._packed = tuple(map(_pack, self._tail.turns))
            self._tail = self._tail._replace(turns=())
        known = {id(turn): size for turn, size in self._sizes}
        size = sum(getsizeof(summary.text) for summary in filter(None, self._tail.marks[1:]))
        sizes = []
        for each in self._packed:
            if isinstance(each, PastTurn):
                sizes.append((each, known.get(id(each)) or _size_of(each)))
            else:
                size += _PACKED_SIZE + each[1].__sizeof__() + each[2].__sizeof__()
        self._sizes = tuple(sizes)
        return size + sum(each for _, each in sizes)

    def replace(self, tail: Tail) -> None:
        check_thread(self._thread)
        self._tail, self._packed = tail, ()

    def add(self, session: SessionRecord, turn: PastTurn, landmark: Landmark | None) -> None:
        """Add a turn that just ended. After a gap it is left for the next load to read."""
        tail = self.snapshot().valid_for(session)
        self.replace(tail.then(turn, landmark) if turn.number == tail.last + 1 else tail)

    def clear(self) -> None:
        self.replace(_NOTHING)
        self._sizes = ()


_NOTHING = Tail()
