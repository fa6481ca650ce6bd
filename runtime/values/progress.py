"""How far a turn has come, read from its rows. Another attempt carries on from here.

Only turns that can resume or wait have notes, as those of a `Handler` can.
A round of tool calls is then stored like this:

    assistant message with the calls, and ROUND     one commit
    START for a call                                before the call runs
    tool message for the call                       after it has run
    WAIT for the calls that need a person           once the others have their results
    DECISION for each of those                      with its tool message, unless it was approved

RESTART is the first row of an attempt that carries on after a crash or a hand-over. STEP and STATE
are a handler's steps and private state, and can come anywhere.
"""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from runtime.values.events import PendingCall
from runtime.values.messages import PromptMessage, Role, ToolCall, TurnStatus
from runtime.values.records import (
    Kept,
    MessageRecord,
    NoteRecord,
    PastTurn,
    StoredTurn,
    to_datetime,
)

NOT_RUN = "This call was not run, because its turn ended first."
OVERTAKEN = "This call was denied, so it did not run. The reason: the user wrote again."


class NoteKind(StrEnum):
    # The round before it records its starts, so a call with no START has surely not run.
    ROUND = "round"
    # These two name a call by its `index` in the round, since a model may repeat an id.
    START = "start"
    DECISION = "decision"
    WAIT = "wait"
    RESTART = "restart"
    STEP = "step"
    # Its data has a list of values for each name.
    STATE = "state"


# These take no place in the positions of events, so they can be stored in the middle of a reply.
PLACELESS_NOTES = (NoteKind.STEP, NoteKind.STATE)


class Note(NamedTuple):
    """A note that is about to be stored."""

    kind: NoteKind
    data: Mapping[str, Any]


class CallState(StrEnum):
    NOT_STARTED = "not_started"
    APPROVED = "approved"
    STARTED = "started"
    # Its round recorded no starts, or its turn had ended and is being tried again.
    UNKNOWN = "unknown"
    FINISHED = "finished"


class OpenCall(NamedTuple):
    """A call of the latest round that has no result. `place` is its index in the round."""

    place: int
    call: ToolCall
    state: CallState = CallState.NOT_STARTED


class Progress(NamedTuple):
    # Tool rounds since a caller last sent the request.
    rounds: int = 0
    # The row of the latest round's calls.
    round_seq: int = 0
    open_calls: Sequence[OpenCall] = ()
    # Whether the latest round has waited for a decision.
    has_waited: bool = False


# A denial or an answer comes with a result, so a decision without one is an approval.
_STATE_AFTER: Mapping[str, CallState] = {
    NoteKind.DECISION: CallState.APPROVED,
    NoteKind.START: CallState.STARTED,
}


def progress_of(turn: StoredTurn) -> Progress:
    rounds = [row for row in turn.messages if row.content.tool_calls]
    if not rounds:
        return Progress()
    # An attempt with no RESTART began with a caller's request, for a turn that had ended. That
    # turn may be an imported copy of an open one, so no call from before is run for the first time.
    restarts = {note.attempt for note in turn.notes if note.kind == NoteKind.RESTART}
    first_attempt = turn.record.attempt
    while first_attempt in restarts:
        first_attempt -= 1

    last = rounds[-1]
    later = turn.rows[last.seq + 1 :]
    answered = {row.content.tool_call_id for row in later if isinstance(row, MessageRecord)}
    notes = [row for row in later if isinstance(row, NoteRecord)]
    is_known = last.attempt >= first_attempt and any(n.kind == NoteKind.ROUND for n in notes)
    # The later note counts, since a handler's call can ask for approval after it has started.
    states = {n.data["index"]: _STATE_AFTER[n.kind] for n in notes if n.kind in _STATE_AFTER}
    open_calls = [
        OpenCall(at, call, states.get(at, CallState.NOT_STARTED) if is_known else CallState.UNKNOWN)
        for at, call in enumerate(last.content.tool_calls)
        if call.id not in answered
    ]
    count = sum(row.attempt >= first_attempt for row in rounds)
    return Progress(count, last.seq, open_calls, any(n.kind == NoteKind.WAIT for n in notes))


def kept_of(turn: StoredTurn) -> Kept:
    return tuple(
        (name, json.dumps(value, ensure_ascii=False, separators=(",", ":")))
        for note in turn.notes
        if note.kind == NoteKind.STATE
        for name, values in note.data.items()
        if isinstance(values, list)  # An imported note can hold anything.
        for value in values
    )


def past_of(turn: StoredTurn) -> PastTurn:
    """What later prompts get of a turn. A call that surely never ran is said not to have run."""
    messages = tuple(row.content for row in turn.messages)
    # An interrupted turn may be an imported copy, whose original can still run the call.
    if turn.record.status in (TurnStatus.CANCELLED, TurnStatus.FAILED, TurnStatus.MERGED):
        progress = progress_of(turn)
        why = OVERTAKEN if turn.record.merged_into and progress.has_waited else NOT_RUN
        messages += tuple(
            PromptMessage(Role.TOOL, why, tool_call_id=call.id, is_error=True)
            for _, call, state in progress.open_calls
            if state in (CallState.NOT_STARTED, CallState.APPROVED)
        )
    return PastTurn.of(turn.record, messages, kept_of(turn))


def calls_of_wait(note: NoteRecord) -> tuple[PendingCall, ...]:
    expires_at = to_datetime(note.data["expires_at"])
    return tuple(
        PendingCall(
            c["id"], c["name"], c["arguments"], c["call_id"], c["kind"], c["by"], expires_at
        )
        for c in note.data["calls"]
    )


def pending_calls(turn: StoredTurn) -> list[PendingCall]:
    """The calls that the turn still waits for."""
    if turn.record.status is not TurnStatus.WAITING:
        return []
    notes = turn.notes
    wait = next(note for note in reversed(notes) if note.kind == NoteKind.WAIT)
    decided = {note.data["id"] for note in notes if note.kind == NoteKind.DECISION}
    return [call for call in calls_of_wait(wait) if call.id not in decided]
