"""What replacing a turn must read: the question to ask again, and the tools that had run."""

from typing import NamedTuple

from runtime.agent.agent import AnyAgent
from runtime.errors import InvalidInputError, NotFoundError
from runtime.memory.effects import Effects
from runtime.storage.base import Reader
from runtime.storage.live_turns import read_live
from runtime.storage.writes import Replacement
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Role, is_empty
from runtime.values.records import Marks, MessageRecord, SessionRecord, StoredTurn, Summary

_PAGE = 500
# How far back the last question is looked for, past turns of appended replies.
_MAX_TURNS_AFTER_QUESTION = 100


class StoredQuestion(NamedTuple):
    """A question to ask again, in place of its own turn. Its attachments are stored already."""

    turn: StoredTurn
    replacement: Replacement

    @property
    def row(self) -> MessageRecord:
        return self.turn.messages[0]


def _is_question(message: PromptMessage) -> bool:
    return message.role is Role.USER and not is_empty(message)


async def find_question(reader: Reader, key: SessionKey, number: int | None) -> StoredQuestion:
    """Read the question of that turn, or else the session's last."""
    if number is not None and type(number) is not int:
        raise InvalidInputError(f"A turn's number is an int, not {type(number).__name__}.")
    session = await reader.session(key)
    if number is not None:
        if not (
            session
            and 0 < number <= session.last_turn
            and (found := await reader.turns(session.id, number, number))
        ):
            raise NotFoundError(f"The session has no turn {number}.")
        if not _is_question(found[0].messages[0].content):
            raise InvalidInputError(f"Turn {number} has no question. Use send(text, replace=...).")
        return StoredQuestion(found[0], Replacement(number, session.id))
    if session is not None:
        last = session.last_turn
        for count in (1, _MAX_TURNS_AFTER_QUESTION):
            first = session.replaced.start_of_last(count, last)
            for turn in reversed(
                await read_live(reader, session.id, session.replaced, first, last)
            ):
                if _is_question(turn.messages[0].content):
                    return StoredQuestion(turn, Replacement(turn.record.number, session.id, last))
    raise NotFoundError("The session has no recent question to ask again.")


async def with_effects(
    reader: Reader, session: SessionRecord, marks: Marks, agent: AnyAgent, last: int
) -> Marks:
    """Return `marks` itself if its note covers the replaced turns up to `last`, or else a copy.

    Only the turns that were replaced since the note was written are read.
    """
    if not (replaced := session.replaced.through(last)):
        return marks
    effects = Effects.load(marks.effects)
    if effects.seen == replaced:
        return marks
    repeatable = {name for name, tool in agent._toolbox.items() if tool._repeatable}
    for first, end in replaced.since(effects.seen):
        for start in range(first, end + 1, _PAGE):
            page = await reader.turns(session.id, start, min(start + _PAGE - 1, end))
            effects = effects.plus(page, repeatable)
    text = effects._replace(seen=replaced).dump()
    return marks._replace(effects=Summary(session.effects + 1, text))
