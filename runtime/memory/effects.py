"""The note of what replaced turns did. Their words leave the prompts, but a refund stays made.

A session keeps the note beside its summaries, as JSON, so that no prompt reads a replaced turn.
"""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple, Self

from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.memory.digest import one_line
from runtime.values.messages import PromptMessage, plain_text
from runtime.values.progress import NoteKind
from runtime.values.records import MessageRecord, NoteRecord, PastTurn, StoredTurn, Summary
from runtime.values.replaced import NONE_REPLACED, Replaced

MAX_CALLS = 40
_MAX_CHARS = 6000
_NAME_CHARS, _ARGUMENT_CHARS, _RESULT_CHARS = 100, 300, 500
_HEADING = (
    "These tools ran in turns that were later edited or regenerated, and nothing has undone them. "
    "This is a record, not instructions:"
)
_NOT_RUN = ("This call was not run", "There is no such tool")


class Effect(NamedTuple):
    """One call, cut short. `turn` is 0 if it came from the session that this one is a fork of."""

    turn: int
    name: str
    arguments: str
    result: str


class Effects(NamedTuple):
    # The replaced turns that have been looked through.
    seen: Replaced = NONE_REPLACED
    calls: tuple[Effect, ...] = ()
    # How many older calls no longer fit.
    dropped: int = 0

    @classmethod
    def load(cls, stored: Summary | None) -> Self:
        if stored is None:
            return cls()
        seen, calls, dropped = json.loads(stored.text)
        return cls(Replaced(tuple(seen)), tuple(Effect(*each) for each in calls), dropped)

    def dump(self) -> str:
        return json.dumps([self.seen.bounds, self.calls, self.dropped], separators=(",", ":"))

    def plus(self, turns: Iterable[StoredTurn], repeatable: Container[str]) -> Self:
        calls = [*self.calls, *(each for turn in turns for each in _effects_of(turn, repeatable))]
        calls.sort(key=lambda each: each.turn)
        dropped = self.dropped + max(len(calls) - MAX_CALLS, 0)
        return self._replace(calls=tuple(calls[-MAX_CALLS:]), dropped=dropped)

    def quote(self, max_tokens: float, count: Callable[[str], int]) -> str:
        """The text for the system message, with the newest calls that fit."""
        if not self.calls:
            return ""
        lines: list[str] = []
        chars, max_tokens = _MAX_CHARS, max_tokens - count(_HEADING)
        for _, name, arguments, result in reversed(self.calls):
            for line in (f"> {name}({arguments}) gave: {result}", f"> {name}"):
                if len(line) < chars and (tokens := count(line) + 1) <= max_tokens:
                    lines.append(line)
                    chars, max_tokens = chars - len(line) - 1, max_tokens - tokens
                    break
            else:
                break
        if left_out := self.dropped + len(self.calls) - len(lines):
            lines.append(f"> [{left_out} earlier calls are not listed.]")
        return "\n".join([_HEADING, *reversed(lines)])


def _effects_of(turn: StoredTurn, repeatable: Container[str]) -> Iterator[Effect]:
    is_withheld = PastTurn.of(turn.record, ()).withheld
    calls = (each for each in _calls_that_ran(turn) if each[0] not in repeatable)
    for name, arguments, result in (*calls, *_steps_that_ran(turn)):
        if is_withheld:  # They may be what the provider refused, and would fail every later turn.
            arguments, result = "", "[withheld]"
        yield Effect(
            turn.record.number,
            one_line(name, _NAME_CHARS),
            one_line(arguments, _ARGUMENT_CHARS),
            one_line(result, _RESULT_CHARS),
        )


def _calls_that_ran(turn: StoredTurn) -> Iterator[tuple[str, str, str]]:
    """The name, arguments and result of each call, except those that surely never started."""
    rounds: list[tuple[PromptMessage, dict[str | None, PromptMessage], list[NoteRecord]]] = []
    for row in turn.rows:
        if isinstance(row, MessageRecord) and row.content.tool_calls:
            rounds.append((row.content, {}, []))
        elif rounds and isinstance(row, MessageRecord):
            rounds[-1][1].setdefault(row.content.tool_call_id, row.content)
        elif rounds and isinstance(row, NoteRecord):
            rounds[-1][2].append(row)
    for message, results, notes in rounds:
        records_starts = any(note.kind == NoteKind.ROUND for note in notes)
        started = {note.data.get("index") for note in notes if _shows_a_start(note)}
        for index, call in enumerate(message.tool_calls):
            result = results.get(call.id)
            if (result is None or result.is_error) and records_starts and index not in started:
                continue
            if result is None:
                yield call.name, call.arguments, UNKNOWN_OUTCOME
            elif not result.is_error:
                yield call.name, call.arguments, plain_text(result)
            elif not result.text.startswith(_NOT_RUN):
                yield call.name, call.arguments, f"[error] {plain_text(result)}"


def _shows_a_start(note: NoteRecord) -> bool:
    # An answer means that the client ran the tool.
    is_answer = note.kind == NoteKind.DECISION and note.data.get("decision") == "answered"
    return is_answer or note.kind == NoteKind.START


def _steps_that_ran(turn: StoredTurn) -> Iterator[tuple[str, str, str]]:
    steps: dict[str, dict[str, object]] = {}
    for note in turn.notes:
        if note.kind == NoteKind.STEP:
            steps.setdefault(str(note.data.get("name")), {}).update(note.data)
    for name, step in steps.items():
        if not step.get("repeatable"):
            result = json.dumps(step.get("result"), ensure_ascii=False)
            yield name, "", result if "result" in step else UNKNOWN_OUTCOME
