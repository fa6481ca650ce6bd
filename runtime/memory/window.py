"""Gate 5: which of the clean turns are sent verbatim, and what stands for the rest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtime.memory.budget import TokenCounter
from runtime.memory.cleaning import CleanTurn
from runtime.memory.digest import Recap, make_digest, quote_summary
from runtime.memory.kinds import Memory, SlidingWindow
from runtime.values.records import Marks, Summary

# Of the tokens that the system prompt, tools and reply leave. The rest is for the question.
_VERBATIM_SHARE = 0.6
_RECAP_SHARE = 0.25


class Window(NamedTuple):
    """The turns from index `start` on are verbatim."""

    start: int
    cut: int = 0
    summary: Summary | None = None


def newest_within(turns: Sequence[CleanTurn], room: float, size: Callable[[CleanTurn], int]) -> int:
    """Return the index from which the sizes of `turns` add up to `room` at most."""
    start = len(turns)
    while start and (room := room - size(turns[start - 1])) >= 0:
        start -= 1
    return start


def _length(turn: CleanTurn) -> int:
    return len(turn.messages)


def reach_of(memory: Memory) -> int:
    """How many earlier messages can matter to a prompt. Tool rows come on top."""
    if isinstance(memory, SlidingWindow):
        return memory.size
    return memory.max_messages + memory.digest_messages + 1


def room_for_recap(memory: Memory, room: int) -> int:
    return 0 if isinstance(memory, SlidingWindow) else int(room * _RECAP_SHARE)


def select(
    memory: Memory,
    turns: Sequence[CleanTurn],
    marks: Marks,
    counter: TokenCounter,
    room: int | None,
) -> Window:
    if isinstance(memory, SlidingWindow):
        return Window(newest_within(turns, memory.size - 1, _length), marks.cut)

    def tokens(turn: CleanTurn) -> int:
        return counter.messages(turn.messages)

    held = next((at for at, turn in enumerate(turns) if turn.number > marks.cut), len(turns))
    start = held
    if (most := newest_within(turns, memory.max_messages, _length)) > held:
        # Keep the fewest whole turns that give `keep_messages`, but stay within `max_messages`.
        short = newest_within(turns, memory.keep_messages - 1, _length)
        start = max(short - 1, most) if memory.keep_messages else len(turns)
    if room is not None and room > 0 and sum(map(tokens, turns[start:])) > room * _VERBATIM_SHARE:
        kept = room * _VERBATIM_SHARE * memory.keep_messages / memory.max_messages
        start = max(start, newest_within(turns, kept, tokens))
    if start == held:
        return Window(start, marks.cut, marks.in_use)
    return Window(start, turns[start - 1].number, marks.latest)


def make_recap(
    memory: Memory, older: Sequence[CleanTurn], summary: Summary | None, chars: int
) -> Recap:
    """Quote the summary, and a digest of what it does not cover, in about `chars`."""
    if isinstance(memory, SlidingWindow):
        return Recap()
    quoted, through = "", 0
    if summary is not None and (text := summary.text[: chars // 2]):
        quoted, through = quote_summary(text), summary.through
    digest = make_digest(
        [turn for turn in older if turn.number > through],
        memory.digest_messages,
        memory.digest_message_chars,
        min(memory.digest_chars, chars - len(quoted)),
    )
    return Recap("\n\n".join(filter(None, (quoted, digest.text))), digest.quoted, through)
