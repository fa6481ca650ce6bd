"""The requests that turn a summary and a span of turns into the next summary."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runtime.memory.cleaning import CleanTurn
from runtime.memory.digest import describe, one_line
from runtime.memory.kinds import RollingSummary
from runtime.memory.speakers import speaker
from runtime.values.messages import PromptMessage, Role
from runtime.values.model import Prompt


class TranscriptPart(NamedTuple):
    """Some transcript. With it, turns up to `through` are whole; None if it ends inside one."""

    text: str
    through: int | None


def split(turns: Iterable[CleanTurn], max_chars: int) -> Iterator[TranscriptPart]:
    """Split between turns, and inside one only if it is too long by itself."""
    held, through = "", None
    for turn in turns:
        texts = ((speaker(each.role, each.author), describe(each)) for each in turn.messages)
        text = "".join(f"{who}: {one_line(text, len(text))}\n" for who, text in texts)
        if held and len(held) + len(text) > max_chars:
            yield TranscriptPart(held, through)
            held = ""
        whole = max(len(text) - 1, 0) // max_chars * max_chars
        for start in range(0, whole, max_chars):
            yield TranscriptPart(text[start : start + max_chars], None)
        held, through = held + text[whole:], turn.number
    if through is not None:
        yield TranscriptPart(held, through)


def summary_prompt(memory: RollingSummary, so_far: str, piece: TranscriptPart) -> Prompt:
    system = f"{memory.prompt}\n\nUse at most {memory.summary_chars} characters."
    request = f"The summary so far:\n{so_far or '(none)'}\n\nThe new messages:\n{piece.text}"
    return Prompt((PromptMessage(Role.SYSTEM, system), PromptMessage(Role.USER, request)))
