"""Gate 3: what of a past turn a later prompt may hold."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from runtime.values.messages import HEARD_STATUSES, PromptMessage, Role, TurnStatus, is_empty
from runtime.values.records import PastTurn

UNKNOWN_OUTCOME = "The outcome of this call is unknown: it may or may not have taken effect."
_WITHHELD = PromptMessage(Role.USER, "[This message was withheld.]")


class CleanTurn(NamedTuple):
    number: int
    messages: Sequence[PromptMessage]
    withheld: bool = False

    def is_tool_row(self, index: int) -> bool:
        """Whether that message is a call or a result, which does not count toward a reach.

        The first message always counts, so that a reach also bounds the number of turns.
        """
        message = self.messages[index]
        return index > 0 and (message.role is Role.TOOL or bool(message.tool_calls))


def clean_backwards(turns: Sequence[PastTurn], refused: bool = False) -> Iterator[CleanTurn]:
    """Clean each turn, the newest first. `refused` is that of the turn which follows them."""
    for turn in reversed(turns):
        # A refusal may be the fault of any content that no model has answered yet.
        withheld = turn.withheld or (refused and not _is_answered(turn))
        refused = turn.refused or withheld
        if withheld:
            yield CleanTurn(turn.number, _tool_names(turn.messages), withheld=True)
        elif turn.status in HEARD_STATUSES:
            yield CleanTurn(turn.number, well_formed(turn.messages))
        else:
            yield CleanTurn(turn.number, well_formed(_side_effects(turn.messages)))


def well_formed(messages: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
    """Drop empty and system messages, and follow each tool call with exactly one result."""
    for message in messages:
        if message.tool_calls or message.role not in _SPEAKERS or is_empty(message):
            break
    else:
        return messages

    kept = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            results = _results(messages, index)
            kept.append(message)
            kept += [results.get(call.id) or _unknown(call.id) for call in message.tool_calls]
        elif message.role in _SPEAKERS and not is_empty(message):
            kept.append(message)
    return kept


_SPEAKERS = (Role.USER, Role.ASSISTANT)


def _results(messages: Sequence[PromptMessage], index: int) -> dict[str | None, PromptMessage]:
    found: dict[str | None, PromptMessage] = {}
    for at in range(index + 1, len(messages)):  # A slice would copy the rest for each round.
        message = messages[at]
        if message.tool_calls:
            break
        if message.role is Role.TOOL:
            found.setdefault(message.tool_call_id, message)
    return found


def _unknown(call_id: str) -> PromptMessage:
    return PromptMessage(Role.TOOL, UNKNOWN_OUTCOME, tool_call_id=call_id, is_error=True)


def _is_answered(turn: PastTurn) -> bool:
    """Whether the turn completed, and its model said something besides calling tools."""
    return turn.status is TurnStatus.COMPLETED and any(
        message.role is Role.ASSISTANT and not is_empty(replace(message, tool_calls=()))
        for message in turn.messages
    )


def _side_effects(messages: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
    """The question and the tool rounds, if a tool had started."""
    if not any(message.tool_calls for message in messages):
        return ()
    return [each for each in messages if each.role is not Role.ASSISTANT or each.tool_calls]


def _tool_names(messages: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
    # As plain text, since the calls themselves may be what the provider refused.
    names = ", ".join(call.name for message in messages for call in message.tool_calls)
    if not names:
        return ()
    return _WITHHELD, PromptMessage(Role.ASSISTANT, f"[Withheld. Tools that were called: {names}]")


def shorten(turns: Sequence[PastTurn], reach: int) -> tuple[list[PastTurn], bool]:
    """Keep the newest turns that give `reach` clean messages besides their tool rows.

    Say whether there were enough.
    """
    kept: list[PastTurn] = []
    for turn, clean in zip(reversed(turns), clean_backwards(turns), strict=True):
        # A turn with nothing to show matters only if it withholds the ones before it.
        if clean.messages or (turn.refused and not (kept and _withholds_only(kept[-1]))):
            kept.append(turn)
            reach -= len(clean.messages) - sum(map(clean.is_tool_row, range(len(clean.messages))))
            if reach <= 0:
                break
    kept.reverse()
    return kept, reach <= 0


def _withholds_only(turn: PastTurn) -> bool:
    return turn.withheld and not _tool_names(turn.messages)
