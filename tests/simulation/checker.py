"""Judge a run by its records alone. It knows the documented rules, and none of the code."""

from collections import Counter
from enum import StrEnum
from itertools import groupby, permutations
from math import inf
from typing import NamedTuple

from runtime.testing.strict import prompt_faults
from runtime.values.messages import Role, TurnStatus
from tests.simulation.records import owner_of, words


class Line(StrEnum):
    PROMPTS = "no prompt is foreign or invalid"
    ACKS = "nothing acknowledged is lost, doubled or out of order"
    TOOLS = "no tool call runs twice"
    ENDS = "every turn ends, and nothing is left running"


class Violation(NamedTuple):
    line: Line
    detail: str


def check(records):
    found = {
        Line.PROMPTS: _bad_prompts(records),
        Line.ACKS: (*_bad_acks(records), *_bad_histories(records), *_bad_memories(records)),
        Line.TOOLS: _repeated_tools(records),
        Line.ENDS: _unfinished(records),
    }
    return [Violation(line, detail) for line, details in found.items() for detail in details]


def _said(messages):
    """The words in order, with each round's results in the order of its calls."""
    results = {each.tool_call_id: each.text for each in messages if each.role is Role.TOOL}
    texts = []
    for message in messages:
        if message.role is not Role.TOOL:
            texts.append(message.text)
            texts += [call.arguments for call in message.tool_calls]
            texts += [results.get(call.id, "") for call in message.tool_calls]
    return words(" ".join(texts))


def _turns(history):
    return {number: list(turn) for number, turn in groupby(history, lambda each: each.turn)}


def _session_id(history):
    return history[0].id.partition("-")[0]


def _bad_prompts(records):
    names = {_session_id(each): name for name, each in records.histories.items() if each}
    for seen in records.prompts:
        if seen.question:
            names.setdefault(seen.session_id, owner_of(seen.question))
    for seen in records.prompts:
        where = f"The prompt for {seen.question or 'a summary'} in {seen.session_id}"
        yield from (f"{where}: {fault}" for fault in prompt_faults(seen.prompt))
        said = _said(seen.prompt.messages)
        # A session that was deleted before any turn of it ran goes by its first word.
        own = seen.session_id, names.get(seen.session_id) or (said and owner_of(said[0]))
        if foreign := [each for each in said if owner_of(each) not in own]:
            yield f"{where} holds another session's {foreign}."


def _bad_acks(records):
    for name, history in records.histories.items():
        turns = _turns(history)
        acks = [ack for ack in records.acks if ack.session == name]
        deletions = [each for each in records.deletions if each.session == name]
        # A deletion excuses whatever began before it was over.
        since = max((each.ended for each in deletions), default=-inf)
        places = []
        for ack in acks:
            if ack.began > since:
                if (place := _place(ack, history, turns)) is None:
                    yield f"{ack} is not in the history."
                elif ack.text and ack.text not in records.saved:
                    places.append((ack, place))
        for (first, here), (second, there) in permutations(places, 2):
            if first.ended < second.began and here > there:
                yield f"{first.text} was acknowledged before {second.text}, but comes after it."

        gone = max((each.began for each in deletions if each.ended < inf), default=-inf)
        texts = {message.text for message in history}
        for ack in acks:
            if ack.ended < gone and ack.reply in texts:
                yield f"{ack} outlived the deletion of its session."


def _place(ack, history, turns):
    """The index of the acknowledged message, or None unless all that was promised is true."""
    turn = turns.get(ack.turn)
    if ack.turn is not None and (turn is None or ack.text not in (None, turn[0].text)):
        return None
    if turn and ack.reply not in (None, turn[-1].text):
        return None
    for index, message in enumerate(history):
        if ack.text in (None, message.text) and ack.turn in (None, message.turn):
            return index if ack.status in (None, message.status) else None
    return None


def _bad_histories(records):
    for name, history in records.histories.items():
        numbers = [number for number, _ in groupby(message.turn for message in history)]
        if numbers != list(range(1, len(numbers) + 1)):
            yield f"The turns of {name} are numbered {numbers}."
        texts = [message.text for message in history]
        texts += [call.arguments for message in history for call in message.tool_calls]
        for each, count in Counter(words(" ".join(texts))).items():
            if count > 1 + (each in records.saved):
                yield f"{each} is stored {count} times."
            if each in records.rejected:
                yield f"{each} was rejected, and yet is stored."
            if owner_of(each) not in (name, _session_id(history)):
                yield f"{each} is stored in {name}."


def _bad_memories(records):
    """A turn's prompt must agree with what the turns before it came to be."""
    sessions = {_session_id(each): _turns(each) for each in records.histories.values() if each}
    for seen in records.prompts:
        if seen.question is None or (turns := sessions.get(seen.session_id)) is None:
            continue
        asked = [number for number, turn in turns.items() if turn[0].text == seen.question]
        if not asked:
            yield f"{seen.question} reached a model, but is not stored."
            continue
        expected = _expected(turns, asked[-1], records.refused)
        messages = seen.prompt.messages
        notes = _said([each for each in messages if each.role is Role.SYSTEM])
        said = _said([each for each in messages if each.role is not Role.SYSTEM])
        where = f"The prompt for {seen.question}"
        while said[-1] != seen.question:
            if (step := said.pop()) not in _said(turns[asked[-1]]):
                yield f"{where} holds {step}, which its turn does not."
        said.pop()

        if strays := sorted(set(notes) - {each for each, _ in expected}):
            yield f"{where} quotes {strays}, which no earlier turn gives."
        for each, required in reversed(expected):
            if said and said[-1] == each:
                said.pop()
            elif required and (said or (seen.whole and each not in notes)):
                yield f"{where} lacks {each}, or has it out of place."
                break
        else:
            if said:
                yield f"{where} holds {said}, which no earlier turn gives."


def _expected(turns, current, refused):
    """Each word that may precede turn `current` in its prompt, and whether it must."""
    expected = []
    suspect = turns[current][0].text in refused
    for number in range(current - 1, 0, -1):
        turn = turns.get(number)
        if not turn:
            continue
        status = turn[0].status
        answered = status is TurnStatus.COMPLETED and turn[-1].role is Role.ASSISTANT
        suspect = turn[0].text in refused or (suspect and not answered)
        if status not in (TurnStatus.COMPLETED, TurnStatus.CANCELLED):
            steps = [each for each in turn if each.tool_calls or each.role is Role.TOOL]
            turn = [turn[0], *steps] if steps else []
        expected[:0] = [(each, answered or not suspect) for each in _said(turn)]
    return expected


def _repeated_tools(records):
    for names in zip(*records.tool_runs, strict=True):
        yield from (f"{name} ran {n} times." for name, n in Counter(names).items() if n > 1)
    for history in filter(None, records.histories.values()):
        stored = {call.id for message in history for call in message.tool_calls}
        for run in records.tool_runs:
            if owner_of(run.job) == _session_id(history) and run.call_id not in stored:
                yield f"{run.job} ran with no stored call, so a retry would run it again."


def _unfinished(records):
    yield from records.leftovers
    for name, history in records.histories.items():
        for number, turn in _turns(history).items():
            if turn[0].status.is_open:
                yield f"Turn {number} of {name} is still {turn[0].status}."
