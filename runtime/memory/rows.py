"""The five gates, on rows from a table of the user's own."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime.errors import InvalidInputError
from runtime.memory.budget import TokenBudget
from runtime.memory.composer import PromptSettings
from runtime.memory.kinds import Memory, RollingSummary, check_memory
from runtime.memory.message_lists import parse_message
from runtime.memory.preview import Preview, Reason, Verdict, composer_for, explain
from runtime.validation import check_choice, check_count, check_text
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Role, TurnStatus, is_blank, is_empty
from runtime.values.records import Marks, PastTurn

Notice = str | re.Pattern[str]
_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "name")


@dataclass(slots=True)
class _Turn:
    status: TurnStatus = TurnStatus.COMPLETED
    ends_in_notice: bool = False
    has_reply: bool = False
    # By the index of their rows.
    messages: dict[int, PromptMessage] = field(default_factory=dict)

    def to_past(self, number: int) -> PastTurn:
        status = TurnStatus.FAILED if self.ends_in_notice else self.status
        return PastTurn(number, status, tuple(self.messages.values()))


def build_prompt(
    key: SessionKey,
    question: str,
    rows: Iterable[Mapping[str, Any]],
    *,
    system: str | None = None,
    memory: Memory | None = None,
    budget: TokenBudget | None = None,
    error_notices: Iterable[Notice] = (),
    cut: int = 0,
) -> Preview:
    """Give the prompt that a turn would send, from whatever rows a loose query returned.

    Rows come oldest first. Each has `tenant`, `user`, `source`, `conversation`, `role` and
    `content`. `cut` is that of the last preview of this conversation, if you kept it.
    """
    memory = memory or RollingSummary()
    check_memory(memory, budget)
    check_count("cut", cut)
    if not isinstance(key, SessionKey):
        raise InvalidInputError(f"key must be a SessionKey, not {type(key).__name__}.")
    asked = PromptMessage(Role.USER, check_text("question", question, sys.maxsize))
    if is_empty(asked):
        raise InvalidInputError("The question is empty. Give it some text.")
    notices = _check_notices(error_notices)

    ids: list[object] = []
    verdicts: dict[int, tuple[str, str, Reason]] = {}
    turns: list[_Turn] = []
    for index, row in enumerate(rows):
        try:
            if not hasattr(row, "keys"):
                raise InvalidInputError(
                    "A row must have named fields, as a dict or sqlite3.Row has."
                )
            row = dict(row)
            ids.append(row.get("id", index))
            if foreign := _foreign(key, row):
                # Another's words stay out of the reasons too, which may be shown to the user.
                verdicts[index] = ("", "", foreign)
            elif notice := _take(turns, index, row, notices):
                verdicts[index] = (notice.role, notice.text, Reason.ERROR)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"rows[{index}]: {error}") from None

    if cut > len(turns):
        raise InvalidInputError("cut is past the last turn. Begin rows at the same row each time.")
    past = [turn.to_past(number) for number, turn in enumerate(turns, 1)]
    composer = composer_for(PromptSettings(memory, budget, (system,)), past, Marks(cut), asked)
    messages, reasons = explain(composer, past, asked)
    cut = composer.window.cut
    own = (each for turn in turns for each in turn.messages.items())
    for (index, message), reason in zip(own, reasons, strict=True):
        verdicts[index] = (message.role, message.text, reason)
    ordered = (Verdict(each, *verdicts[index]) for index, each in enumerate(ids))
    return Preview(
        messages, (*ordered, Verdict(None, asked.role, asked.text, Reason.QUESTION)), cut
    )


def _check_notices(notices: Iterable[Notice]) -> list[Notice]:
    listed: list[Notice] = [notices] if isinstance(notices, str | re.Pattern) else list(notices)
    if not all(isinstance(each, str | re.Pattern) and each for each in listed):
        raise InvalidInputError("Each error notice must be some text, or a compiled pattern.")
    return listed


def _foreign(key: SessionKey, row: Mapping[str, Any]) -> Reason | None:
    if missing := {"tenant", "user", "source", "conversation"} - row.keys():
        raise InvalidInputError(f"It has no {min(missing)!r}. Select all four parts of the key.")
    source, conversation = row["source"], row["conversation"]
    if (row["tenant"], row["user"]) != (key.tenant, key.user) or not (source and conversation):
        return Reason.OTHER_IDENTITY
    if (str(source).lower(), str(conversation).lower()) != (key.source, key.conversation):
        return Reason.OTHER_CONVERSATION
    return None


def _take(
    turns: list[_Turn], index: int, row: Mapping[str, Any], notices: Sequence[Notice]
) -> PromptMessage | None:
    """Add the row to its turn, or return its message if it is an error notice."""
    message = parse_message(
        {name: row[name] for name in _FIELDS if name in row}, sys.maxsize
    ).content
    if message.role is Role.USER or not turns:
        turns.append(_Turn())
    turn = turns[-1]
    if row.get("status") is not None and turn.status is TurnStatus.COMPLETED:
        turn.status = check_choice("status", row["status"], TurnStatus)
    text = message.text.strip()
    if message.role is not Role.USER and any(
        text.startswith(each) if isinstance(each, str) else each.search(text) for each in notices
    ):
        turn.ends_in_notice = not turn.has_reply
        return message
    turn.ends_in_notice &= is_blank(text)
    turn.has_reply |= message.role is Role.ASSISTANT and not message.tool_calls
    turn.messages[index] = message
    return None
