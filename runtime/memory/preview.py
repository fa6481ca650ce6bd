"""A prompt, with the reason why each message is in it or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from runtime.memory.cleaning import CleanTurn
from runtime.memory.composer import Composer, PromptSettings
from runtime.values.messages import (
    HEARD_STATUSES,
    PromptMessage,
    Role,
    TurnStatus,
    is_empty,
    is_placeholder,
)
from runtime.values.records import Marks, PastTurn


class Reason(StrEnum):
    QUESTION = "question"
    VERBATIM = "verbatim"
    DIGEST = "digest"
    SUMMARY = "summary"
    RECALLED = "recalled"
    SIMILAR = "similar"
    NEIGHBOUR = "neighbour"
    OTHER_IDENTITY = "other_identity"
    OTHER_CONVERSATION = "other_conversation"
    EMPTY = "empty"
    ERROR = "error"
    UNFINISHED = "unfinished"
    WITHHELD = "withheld"
    STORED_SYSTEM = "stored_system"
    STRAY_RESULT = "stray_result"
    DOUBLED = "doubled"
    WINDOW = "window"
    BUDGET = "budget"


_GATES = {
    Reason.OTHER_IDENTITY: 1,
    Reason.OTHER_CONVERSATION: 2,
    Reason.EMPTY: 3,
    Reason.ERROR: 3,
    Reason.UNFINISHED: 3,
    Reason.WITHHELD: 3,
    Reason.STORED_SYSTEM: 3,
    Reason.STRAY_RESULT: 3,
    Reason.DOUBLED: 4,
    Reason.WINDOW: 5,
    Reason.BUDGET: 5,
}


@dataclass(frozen=True, slots=True)
class Verdict:
    """What became of one message. The question has no `id`."""

    id: object
    role: str
    text: str
    reason: Reason

    @property
    def gate(self) -> int | None:
        """The gate that kept it out, or None if it is in the prompt in some form."""
        return _GATES.get(self.reason)


@dataclass(frozen=True, slots=True)
class Preview:
    """`cut` is the last turn that is not sent verbatim, or 0."""

    messages: tuple[PromptMessage, ...]
    verdicts: tuple[Verdict, ...]
    cut: int


def is_unanswered(turn: PastTurn, question: PromptMessage) -> bool:
    """Gate 4: whether `turn` is this very question, saved beforehand."""
    return (
        turn.status is TurnStatus.COMPLETED
        and any(question in (each, replace(each, author=None)) for each in turn.messages[:1])
        and all(is_placeholder(message) for message in turn.messages[1:])
    )


def composer_for(
    settings: PromptSettings, past: Sequence[PastTurn], marks: Marks, question: PromptMessage
) -> Composer:
    doubled = bool(past) and is_unanswered(past[-1], question)
    return Composer(settings, past[:-1] if doubled else past, marks)


def explain(
    composer: Composer, past: Sequence[PastTurn], question: PromptMessage
) -> tuple[tuple[PromptMessage, ...], list[Reason]]:
    """Return the prompt, and a reason for each message of `past` in order."""
    earlier = past[: len(composer.turns)]
    messages = composer.compose([question]).messages
    quoted = set(map(id, composer.recap.quoted))
    reasons: list[Reason] = []
    for index, (turn, clean) in enumerate(zip(earlier, composer.turns, strict=True)):
        for message, fault in _reasons_left_out(turn, clean):
            if fault is not None:
                reasons.append(fault)
            elif index >= composer.start:
                reasons.append(Reason.VERBATIM)
            elif id(message) in quoted:
                reasons.append(Reason.DIGEST)
            elif turn.number <= composer.recap.summarized:
                reasons.append(Reason.SUMMARY)
            else:
                reasons.append(Reason.BUDGET if index >= composer.window.start else Reason.WINDOW)
    if len(earlier) < len(past):
        reasons += [Reason.DOUBLED] + [Reason.EMPTY] * (len(past[-1].messages) - 1)
    return messages, reasons


def _reasons_left_out(
    turn: PastTurn, clean: CleanTurn
) -> Iterator[tuple[PromptMessage, Reason | None]]:
    kept = set(map(id, clean.messages))
    for message in turn.messages:
        if id(message) in kept:
            yield message, None
        elif clean.withheld:
            yield message, Reason.WITHHELD
        elif turn.status is TurnStatus.FAILED:
            yield message, Reason.ERROR
        elif turn.status not in HEARD_STATUSES:
            yield message, Reason.UNFINISHED
        elif message.role is Role.SYSTEM:
            yield message, Reason.STORED_SYSTEM
        else:
            yield message, Reason.EMPTY if is_empty(message) else Reason.STRAY_RESULT
