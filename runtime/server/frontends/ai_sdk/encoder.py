"""From a turn's events to the chunks of one UI message. It does no I/O.

Three habits of the client shape this:

- It takes a stream that just ends for a success. So every stream ends with `finish`, `abort` or
  `error`, and the message's metadata has the turn's `status`.
- It runs each call that is not `providerExecuted`. We learn whose a call is only when the turn
  waits, so all begin as ours, and one is sent again as the client's if it is still unanswered.
- `sendAutomaticallyWhen` posts again for as long as a part looks newly decided. So each decision
  is followed by a chunk that moves its part on.
"""

import json
from collections.abc import Container, Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from runtime import (
    DecisionEvent,
    EndEvent,
    Event,
    Position,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    TurnStatus,
    WaitingEvent,
)
from runtime.server.errors import to_api_error
from runtime.server.frontends.replies import HIDDEN_ERROR, NO_RESULT, Call, Calls, Piece, restarts

Chunk = dict[str, Any]

_FINISH_REASONS = {"stop": "stop", "length": "length", "content_filter": "content-filter"}
_CUT = "The reply goes on, but this connection cannot follow it. Resume the stream."
_RESTARTED = "The reply was begun again. Resume the stream."


class Encoder:
    """Give it a turn's events from the first, in batches, until it `is_done`.

    Args:
        seen: The client's message has the events up to here, so they give no chunks.
        version: Only 7 can take text back. The stream of 6 fails there, and must be resumed.
    """

    def __init__(
        self, reveal: Container[str], *, seen: Position | None = None, version: int = 6
    ) -> None:
        self.is_done = False
        self._reveal = reveal
        self._seen = seen or Position()
        self._version = version
        self._calls = Calls()
        # The stored message that the current step shows. None after that step was reset.
        self._step: int | None = None
        self._is_in_step = False
        # The kind and the id of the text or reasoning that is being written.
        self._part: tuple[str, str] | None = None
        # The attempt that wrote pieces since the last other event, if any were sent.
        self._draft_attempt: int | None = None

    def start(self, message_id: str, turn: int) -> Chunk:
        metadata = {"turn": turn, "status": "running"}
        return {"type": "start", "messageId": message_id, "messageMetadata": metadata}

    def encode(self, batch: Sequence[Event]) -> list[Chunk]:
        chunks: list[Chunk] = []
        for event in batch:
            calls = self._calls.take(event)
            if event.position > self._seen and not self.is_done:
                chunks += self._chunks_of(event, calls)
        if not self.is_done and (awaited := self._calls.awaiting_user):
            chunks += self._ask_user(awaited)
        return chunks

    def cut(self) -> Chunk:
        """The last chunk of a stream whose turn goes on without it."""
        return self._fail(_CUT)

    def _chunks_of(self, event: Event, calls: Sequence[Call]) -> Iterator[Chunk]:
        if self._draft_attempt is not None and restarts(event, self._draft_attempt):
            if self._version < 7:
                yield self._fail(_RESTARTED)
                return
            self._step = self._part = self._draft_attempt = None
            yield {"type": "reset-step"}
        if isinstance(event, Piece):
            yield from self._piece(event)
            return
        self._draft_attempt = None
        yield from self._end_part()
        match event:
            case ToolCallEvent():
                yield from self._enter_step(event.position)
                yield self._input(calls[0])
            case WaitingEvent():
                # The user may see their own calls' arguments, which may have been hidden so far.
                yield from (self._input(call) for call in calls if call.is_the_users)
            case DecisionEvent():
                for call in calls:
                    yield from self._decision(call)
            case ToolResultEvent():
                yield from (self._output(call, event) for call in calls if not _is_denied(call))
            case EndEvent():
                yield from self._end(event, calls)

    def _piece(self, event: TextEvent | ReasoningEvent) -> Iterator[Chunk]:
        kind = "text" if isinstance(event, TextEvent) else "reasoning"
        if kind == "reasoning" and "reasoning" not in self._reveal:
            return
        yield from self._enter_step(event.position)
        if self._part is None or self._part[0] != kind:
            yield from self._end_part()
            self._part = kind, str(event.position)
            yield {"type": f"{kind}-start", "id": self._part[1]}
        self._draft_attempt = event.position.attempt
        yield {"type": f"{kind}-delta", "id": self._part[1], "delta": event.text}

    def _enter_step(self, position: Position) -> Iterator[Chunk]:
        if self._step not in (None, position.message):
            yield from self._end_step()
        if not self._is_in_step:
            yield {"type": "start-step"}
        self._step, self._is_in_step = position.message, True

    def _end_part(self) -> Iterator[Chunk]:
        if self._part is not None:
            yield {"type": f"{self._part[0]}-end", "id": self._part[1]}
        self._part = None

    def _end_step(self) -> Iterator[Chunk]:
        yield from self._end_part()
        if self._is_in_step:
            yield {"type": "finish-step"}
        self._is_in_step = False

    def _input(self, call: Call, *, is_ours: bool = True) -> Chunk:
        is_shown = call.shows_arguments(self._reveal) and call.arguments.strip()
        return {
            "type": "tool-input-available",
            "toolCallId": call.id,
            "toolName": call.name,
            "input": _parsed(call.arguments) if is_shown else {},
            "providerExecuted": is_ours,
        }

    def _output(self, call: Call, result: ToolResultEvent) -> Chunk:
        is_shown = call.shows_result(self._reveal)
        if result.is_error:
            return _tool_error(call, result.text if is_shown else HIDDEN_ERROR)
        return {
            "type": "tool-output-available",
            "toolCallId": call.id,
            "output": _parsed(result.text) if is_shown else None,
            "providerExecuted": True,
        }

    def _decision(self, call: Call) -> Iterator[Chunk]:
        if call.decision == "approved":
            yield self._input(call)
        elif _is_denied(call):
            # A denied part must have its request. One that the client has also holds its reason.
            if call.waited_at and call.waited_at > self._seen:
                yield _approval_request(call)
            yield {"type": "tool-output-denied", "toolCallId": call.id}

    def _ask_user(self, calls: Sequence[Call]) -> Iterator[Chunk]:
        for call in calls:
            if call.waited_at and call.waited_at <= self._seen:
                continue  # The client was asked already, and may be running the tool.
            yield (
                self._input(call, is_ours=False)
                if call.is_run_by_client
                else _approval_request(call)
            )
        yield from self._end_step()
        yield self._finish("tool-calls", TurnStatus.WAITING)

    def _end(self, end: EndEvent, unfinished: Sequence[Call]) -> Iterator[Chunk]:
        for call in unfinished:
            yield _tool_error(call, NO_RESULT)
        yield from self._end_step()
        if end.error is None:
            reason = end.reply.finish_reason if end.reply else ""
            yield self._finish(_FINISH_REASONS.get(reason, "other"), end.status)
            return
        why = to_api_error(end.error).message
        yield {"type": "message-metadata", "messageMetadata": {"status": end.status, "error": why}}
        self.is_done = True
        is_cancelled = end.status is TurnStatus.CANCELLED
        yield {"type": "abort", "reason": why} if is_cancelled else self._fail(why)

    def _finish(self, reason: str, status: TurnStatus) -> Chunk:
        self.is_done = True
        return {"type": "finish", "finishReason": reason, "messageMetadata": {"status": status}}

    def _fail(self, why: str) -> Chunk:
        self.is_done = True
        return {"type": "error", "errorText": why}


def _is_denied(call: Call) -> bool:
    return call.decision == "denied" and not call.is_run_by_client


def _approval_request(call: Call) -> Chunk:
    assert call.pending is not None
    return {"type": "tool-approval-request", "approvalId": call.pending.id, "toolCallId": call.id}


def _tool_error(call: Call, text: str) -> Chunk:
    return {
        "type": "tool-output-error",
        "toolCallId": call.id,
        "errorText": text,
        "providerExecuted": True,
    }


def _parsed(text: str) -> Any:
    """Return the object or the list that `text` holds, or else `text`."""
    try:
        value = from_json(text, allow_inf_nan=False)
        written = json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    # The client fails the whole chat on a key that could pollute a prototype.
    is_safe = '"__proto__":' not in written and '"constructor":' not in written
    return value if is_safe and isinstance(value, dict | list) else text
