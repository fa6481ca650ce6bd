"""Which stored messages can be found, and how long ones are split into passages."""

from collections.abc import Iterator, Sequence

from runtime.memory.cleaning import clean_backwards
from runtime.memory.recall import Passage
from runtime.values.messages import HEARD_STATUSES, Role, is_blank, plain_text
from runtime.values.progress import past_of
from runtime.values.records import StoredTurn

MAX_CHARS = 800


def passages_of(session_id: int, turns: Sequence[StoredTurn]) -> list[Passage]:
    """Return what users and the model said, leaving out the turns that a prompt would withhold."""
    cleaned = list(clean_backwards([past_of(turn) for turn in turns]))
    return [
        Passage(
            session_id,
            row.turn,
            row.seq,
            part,
            row.created_at,
            row.content.role,
            text,
            row.content.author,
        )
        for turn, clean in zip(turns, reversed(cleaned), strict=True)
        if turn.record.status in HEARD_STATUSES and not clean.withheld
        for row in turn.messages
        if row.content.role in (Role.USER, Role.ASSISTANT)
        for part, text in enumerate(_split(plain_text(row.content)))
        if not is_blank(text)
    ]


def _split(text: str) -> Iterator[str]:
    """Split after a sentence if possible, or else after a word."""
    start = 0
    while len(text) - start > MAX_CHARS:
        low, high = start + MAX_CHARS // 2, start + MAX_CHARS
        sentence = max(text.rfind(mark, low, high) for mark in ("\n", ". ", "。"))
        end = (sentence + 1) or (text.rfind(" ", low, high) + 1) or high
        yield text[start:end]
        start = end
    yield text[start:]
