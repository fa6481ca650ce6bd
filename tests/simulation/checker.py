"""Judge a run by its records alone. It knows the documented rules, and none of the code."""

from collections import Counter
from enum import StrEnum
from itertools import groupby, permutations
from math import inf
from typing import NamedTuple

from runtime.testing.strict import prompt_faults
from runtime.values.messages import Role, TurnStatus
from runtime.values.records import MessageRecord
from tests.simulation.records import INSTRUCTIONS, LOOK, PAY, PICK, label_of, owner_of, words


class Line(StrEnum):
    PROMPTS = "no prompt is foreign or invalid"
    ACKS = "nothing acknowledged is lost, doubled or out of order"
    TOOLS = "no tool call runs twice unless it is repeatable, or without its approval"
    ENDS = "every turn ends, and nothing is left running"
    ANSWERS = "every accepted turn that can resume gets its answer"
    FORMAT = "nothing is stored that a live process of format 1 cannot read"
    EDITS = "no later prompt holds a replaced turn, and each lists the tools that it ran"
    BURSTS = "a reply is delivered once at most, and giving way cuts no tool short"
    FEEDS = "a feed gives each turn once and in order, and its reader ends up with what is stored"


class Violation(NamedTuple):
    line: Line
    detail: str


def check(records):
    found = {
        Line.PROMPTS: _bad_prompts(records),
        Line.ACKS: (*_bad_acks(records), *_bad_histories(records), *_bad_memories(records)),
        Line.TOOLS: (*_bad_tool_runs(records), *_bad_steps(records), *_bad_decisions(records)),
        Line.ENDS: _unfinished(records),
        Line.ANSWERS: _unanswered(records),
        Line.FORMAT: _unreadable(records),
        Line.EDITS: _bad_edits(records),
        Line.BURSTS: _bad_bursts(records),
        Line.FEEDS: _bad_feeds(records),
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
        is_instructed = any(INSTRUCTIONS in each.text for each in seen.prompt.messages)
        if is_instructed != (seen.question in records.with_context):
            yield f"{where} does not have the instructions that its turn was sent with."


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
                if place is not None and ack.read not in (None, stored := _shown(turns, ack.turn)):
                    yield f"A reader of turn {ack.turn} of {name} has {ack.read}, not {stored}."
        for (first, here), (second, there) in permutations(places, 2):
            if first.ended < second.began and here > there:
                yield f"{first.text} was acknowledged before {second.text}, but comes after it."

        gone = max((each.began for each in deletions if each.ended < inf), default=-inf)
        texts = {message.text for message in history}
        for ack in acks:
            if ack.ended < gone and ack.reply in texts:
                yield f"{ack} outlived the deletion of its session."


def _shown(turns, number):
    """The words of a turn after its question, in the order in which they are stored."""
    texts = []
    for message in turns.get(number, [])[1:]:
        texts += [message.text, *(call.arguments for call in message.tool_calls)]
    return words(" ".join(texts))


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
        notes = words(_split_system(messages)[1])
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
    for number in _live_before(turns, current):
        turn = turns.get(number)
        if not turn:
            continue
        status = turn[0].status
        answered = status is TurnStatus.COMPLETED and turn[-1].role is Role.ASSISTANT
        suspect = turn[0].text in refused or (suspect and not answered)
        if status not in (TurnStatus.COMPLETED, TurnStatus.CANCELLED, TurnStatus.MERGED):
            steps = [each for each in turn if each.tool_calls or each.role is Role.TOOL]
            turn = [turn[0], *steps] if steps else []
        expected[:0] = [(each, answered or not suspect) for each in _said(turn)]
    return expected


def _live_before(turns, number):
    """The turns that turn `number` follows on from, the latest first."""
    while number > 1:
        if number in turns and turns[number][0].replaces:
            number = turns[number][0].replaces
        else:
            number -= 1
            yield number


def _split_system(messages):
    """The system message's note of tools that ran in replaced turns, and the rest of it."""
    parts = [p for each in messages if each.role is Role.SYSTEM for p in each.text.split("\n\n")]
    note = [part for part in parts if part.startswith("These tools ran")]
    return " ".join(note), " ".join(part for part in parts if part not in note)


def _bad_edits(records):
    sessions = {_session_id(each): _turns(each) for each in records.histories.values() if each}
    ran = {run.call_id for run in records.tool_runs if run.tool != LOOK}
    for seen in records.prompts:
        turns = sessions.get(seen.session_id, {})
        if not (asked := [n for n, turn in turns.items() if turn[0].text == seen.question]):
            continue
        where, messages = f"The prompt for {seen.question}", seen.prompt.messages
        live = {asked[-1], *_live_before(turns, asked[-1])}
        gone = [each for n in turns if n < asked[-1] and n not in live for each in turns[n]]
        note, rest = _split_system(messages)
        shown = {*words(rest), *_said([each for each in messages if each.role is not Role.SYSTEM])}
        # A question that was saved and then asked can be in two turns.
        if stale := sorted(shown.intersection(_said(gone)) - set(records.saved)):
            yield f"{where} holds {stale}, which had been replaced."
        calls = [call for each in gone for call in each.tool_calls if call.id in ran]
        listed = set(words(note))
        unlisted = [call for call in calls if not listed.issuperset(words(call.arguments))]
        if len(unlisted) > note.count("[withheld]"):
            yield f"{where} does not say that {unlisted} ran."
        # A run that has lost its claim may read the note of a later turn.
        replaced = [each for turn in turns.values() for each in turn if each.replaced_by]
        texts = [
            call.arguments for each in replaced for call in each.tool_calls if call.name != LOOK
        ]
        texts += [each.text for each in replaced if each.role is Role.TOOL]
        if strays := sorted(listed - set(words(" ".join(texts)))):
            yield f"{where} lists {strays}, which no tool of a replaced turn gives."


def _bad_bursts(records):
    posted = Counter(each.reply for each in records.deliveries if not each.is_repeat)
    yield from (f"{reply} was delivered {n} times." for reply, n in posted.items() if n > 1)
    for history in records.histories.values():
        turns = _turns(history)
        for number, turn in turns.items():
            question, is_merged = turn[0].text, turn[0].status is TurnStatus.MERGED
            got = [each for each in records.deliveries if each.question == question]
            is_wrong = any((each.turn > number) != is_merged or each.turn < number for each in got)
            # A question that was saved, or repeated after a deletion, can have had two turns.
            if is_wrong and question not in records.saved and not records.deletions:
                yield f"{question} is {turn[0].status}, and its callers got {got}."
            if not is_merged:
                continue
            if question not in records.merging or not _has_later(turns, number, records.merging):
                yield f"{question} gave way, though it or all after it were not sent with merge."
            cut = [c.id for each in turn for c in each.tool_calls if c.id in records.cut_short]
            if cut and not _lost_attempts(records, _session_id(turn), number):
                yield f"{question} gave way in the middle of {cut}."


def _has_later(turns, number, questions):
    return any(turn[0].text in questions for n, turn in turns.items() if n > number)


def _bad_tool_runs(records):
    runs = records.tool_runs
    # A repeatable call may run again, but only as the same call.
    counted = [run[:2] for run in runs if run.tool != LOOK]
    counted += sorted({run[:2] for run in runs if run.tool == LOOK})
    for names in zip(*counted, strict=True):
        yield from (f"{name} ran {n} times." for name, n in Counter(names).items() if n > 1)

    contexts = {label_of(question): question for question in records.with_context}
    for run in runs:
        if run.context != contexts.get(label_of(run.job)):
            yield f"{run.job} ran with the context {run.context}."
    for history in filter(None, records.histories.values()):
        stored = {call.id: call for message in history for call in message.tool_calls}
        for run in runs:
            if owner_of(run.job) != _session_id(history):
                continue
            if run.call_id not in stored:
                yield f"{run.job} ran with no stored call, so a retry would run it again."
            elif words(stored[run.call_id].arguments) != [run.job]:
                yield f"{run.job} ran in place of the stored arguments."

    told = [each for seen in records.prompts for each in seen.prompt.messages]
    told += [each for history in records.histories.values() for each in history]
    not_run = {each.tool_call_id for each in told if "not run" in each.text}
    yield from (f"{r.job} ran, but is said not to have." for r in runs if r.call_id in not_run)


def _bad_steps(records):
    # A request that is repeated after a deletion can get the same number in the new session.
    deleted = {each.session for each in records.deletions}
    runs = [each for each in records.steps_run if owner_of(each.question) not in deleted]
    returned = {each for each in records.steps_returned if owner_of(each.question) not in deleted}
    for step, n in Counter(each[:3] for each in runs if each.name != LOOK).items():
        if n > 1:
            yield f"The step {step} ran {n} times."
    for step, n in sorted(Counter(each[:3] for each in returned).items()):
        if n > 1:
            yield f"The step {step} returned {n} different results."
    yield from (f"No run gave {each}." for each in sorted(returned.difference(runs)))


def _bad_decisions(records):
    winners = {}
    for verdict in records.verdicts:
        if verdict.won and verdict.is_forbidden:
            yield f"A user decided on {verdict.job}, which is the host's to decide."
        if (
            verdict.won
            and winners.setdefault(verdict.call_id, verdict.decision) != verdict.decision
        ):
            yield f"Two contrary decisions on {verdict.job} both won."

    # The decisions that won, or that may have.
    standing = [
        each
        for each in records.verdicts
        if each.won is not False and winners.get(each.call_id, each.decision) == each.decision
    ]
    for run in records.tool_runs:
        approvals = (each for each in standing if each[:3] == (run.call_id, run.job, "approve"))
        if run.tool == PAY and not any(each.began < run.at for each in approvals):
            yield f"{run.job} ran before any approval of it had won."

    for history in filter(None, records.histories.values()):
        results = {each.tool_call_id: each.text for each in history if each.role is Role.TOOL}
        for call in (call for message in history for call in message.tool_calls):
            result = results.get(call.id, "")
            stored = "deny" if "was denied" in result else result if call.name == PICK else ""
            if stored == "deny" or words(stored):
                if not any((each.call_id, each.decision) == (call.id, stored) for each in standing):
                    yield f"The result of {call.id} is from a decision that did not win."
            elif winners.get(call.id, "approve") != "approve":
                yield f"The decision that won on {call.id} is not its result."


def _unfinished(records):
    yield from records.leftovers
    for name, history in records.histories.items():
        for number, turn in _turns(history).items():
            if turn[0].status.is_open:
                yield f"Turn {number} of {name} is still {turn[0].status}."


def _unanswered(records):
    for adoption in records.adopted:
        if adoption not in records.announced:
            yield f"on_resume was not called for {adoption}."
    for question, count in Counter(records.kills).items():
        if count > records.max_attempts:
            yield f"{question} killed {count} processes, and should have been given up before."
    for name, history in records.histories.items():
        turns = _turns(history)
        for number, turn in turns.items():
            question = turn[0].text
            if question not in records.resumable or question in records.not_resumable:
                continue
            if not _has_answer_or_excuse(records, name, turns, number):
                yield f"{question} has no answer. It is {turn[0].status}: {turn[0].error}"
            # A caller's repeat of a turn that had ended leaves its open calls as they are.
            if turn[0].status is TurnStatus.COMPLETED and records.resumable.count(question) == 1:
                yield from _dropped_calls(turn)


def _dropped_calls(turn):
    results = {each.tool_call_id: each.text for each in turn if each.role is Role.TOOL}
    for call in (call for message in turn for call in message.tool_calls):
        if call.id not in results or (call.name == LOOK and "is unknown" in results[call.id]):
            yield f"{turn[0].text} was answered without the result of {call.id}."


def _has_answer_or_excuse(records, name, turns, number):
    turn = turns[number]
    question, error = turn[0].text, turn[0].error or ""
    match turn[0].status:
        case TurnStatus.COMPLETED:
            is_reply = turn[-1].role is Role.ASSISTANT and not turn[-1].tool_calls
            return is_reply or (len(turn) == 1 and question in records.saved)
        case TurnStatus.FAILED:
            return question in records.failed or question in records.refused
        case TurnStatus.CANCELLED if "nobody decided" in error:
            decided = {each.call_id for each in records.verdicts if each.won}
            calls = [call for message in turn for call in message.tool_calls]
            return any(call.name in (PAY, PICK) and call.id not in decided for call in calls)
        case TurnStatus.MERGED:
            return True  # The turn that it gave way to is judged by itself.
        case TurnStatus.CANCELLED if "wrote again" in error:
            return _has_later(turns, number, records.merging)
        case TurnStatus.CANCELLED if turn[0].replaced_by:
            return True
        case TurnStatus.CANCELLED:
            is_interrupted = _has_later(turns, number, records.interrupting)
            return is_interrupted or not {question, (name, number)}.isdisjoint(records.cancelled)
        case TurnStatus.INTERRUPTED if "given up" in error:
            return _lost_attempts(records, _session_id(turn), number) >= records.max_attempts
    return False


def _lost_attempts(records, session_id, number):
    """Count the attempts during which their process died or lost its storage."""
    return sum(
        any(
            each.process == attempt.process
            and each.began < attempt.ended
            and each.ended > attempt.began
            for each in records.mishaps
        )
        for attempt in records.attempts
        if attempt[:2] == (session_id, number)
    )


def _unreadable(records):
    for row in records.rows_beside_format_1:
        if not isinstance(row, MessageRecord):
            yield f"Format 1 cannot read {row}."
    for turn in records.turns_beside_format_1:
        is_unclaimed = turn.status.is_open and turn.claim is None
        if (
            is_unclaimed
            or turn.resume
            or turn.options
            or turn.deaths
            or turn.wake_at
            or turn.replaces
            or turn.burst_at
            or turn.merged_into
        ):
            yield f"Format 1 would misread {turn}."


def _bad_feeds(records):
    for name, stored in records.stored_lists.items():
        if (listed := records.shown_lists.get(name)) != stored:
            yield f"The list beside {name} shows {listed}, not {stored}."
    for name, shown in records.shown_turns.items():
        turns = _turns(records.histories.get(name, ()))
        if (numbers := [each.number for each in shown]) != list(turns):
            yield f"The feed of {name} gave the turns {numbers}, not {list(turns)}."
            continue
        for turn, messages in zip(shown, turns.values(), strict=True):
            first = messages[0]
            question = first.text if first.role is Role.USER else None
            texts = [
                text
                for each in messages
                if each.role is not Role.USER
                for text in (each.text, *(call.arguments for call in each.tool_calls))
            ]
            # A turn that was cut short may have shown text that was never stored.
            said = words(" ".join(texts)) if first.status is TurnStatus.COMPLETED else turn.words
            if turn != (stored := (first.turn, question, first.replaces, first.status, said)):
                yield f"The feed of {name} shows {turn}, not {stored}."
