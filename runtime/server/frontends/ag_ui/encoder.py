"""From a turn's events to those of one AG-UI run. It does no I/O.

Three habits of the client shape this:

- It takes a stream that just ends for a success. So every run ends with `RUN_FINISHED` or
  `RUN_ERROR`.
- It adds text to a message that it has already, and only a snapshot of the whole history takes any
  back. So a run that joins or restarts a reply sends the client's own earlier messages back to it,
  with what storage has of the reply.
- It may run a tool as soon as the call ends. We learn only when the turn waits whether the user
  may see hidden arguments, so such a call stays open until then.
"""

from collections.abc import Container, Iterable, Iterator, Sequence

from runtime import (
    EndEvent,
    Event,
    Position,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    TurnStatus,
    WaitingEvent,
)
from runtime.server.errors import to_api_error
from runtime.server.frontends.ag_ui.messages import (
    Json,
    arguments_of,
    reply_messages,
    result_of,
    step_id,
)
from runtime.server.frontends.ag_ui.request import APPROVAL_SCHEMA
from runtime.server.frontends.replies import Call, Calls, Piece, compact, restarts

_CUT = "The reply goes on, but this connection cannot follow it. Run the agent again."


def snapshot(messages: Sequence[Json]) -> Json:
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


class Encoder:
    """Give it a turn's events from the first, in batches, until it `is_done`.

    Args:
        run: The `threadId` and the `runId`.
        earlier: The messages that come before the reply.
        seen: Begin with a snapshot that has the events up to here. With None, the client has
            `earlier` and no more.
        reasoning_ids: The reply's reasoning messages that the client has.
    """

    def __init__(
        self,
        reveal: Container[str],
        run: Json,
        reply_id: str,
        earlier: Sequence[Json],
        *,
        seen: Position | None = None,
        reasoning_ids: Iterable[str] = (),
    ) -> None:
        self.is_done = False
        self._reveal = reveal
        self._run = run
        self._reply_id = reply_id
        self._earlier = earlier
        self._seen = seen
        self._reasoning_ids = dict.fromkeys(reasoning_ids)
        self._events: list[Event] = []
        self._calls = Calls()
        self._open_calls: dict[str, Call] = {}
        # The role and the id of the message that is being written.
        self._part: tuple[str, str] | None = None

    def encode(self, batch: Sequence[Event]) -> list[Json]:
        frames: list[Json] = []
        for event in batch:
            if self._seen is not None and event.position > self._seen:
                frames += self._snapshot()
            calls = self._calls.take(event)
            if self._seen is None:
                frames += self._frames_of(event, calls)
            self._events.append(event)
        if self._seen is not None:
            frames += self._snapshot()
        if not self.is_done and (awaited := self._calls.awaiting_user):
            frames += self._ask_user(awaited)
        return frames

    def cut(self) -> Json:
        """The last event of a run whose turn goes on without it."""
        return self._fail(_CUT, "closed")

    def _snapshot(self) -> Iterator[Json]:
        self._seen = None
        yield from self._end_part()
        reply = reply_messages(self._reply_id, compact(self._events), self._reveal)
        # The client keeps its reasoning if a snapshot has none, so that is emptied instead.
        kept = {message["id"] for message in reply}
        lost = (id for id in self._reasoning_ids if id not in kept)
        emptied = ({"id": id, "role": "reasoning", "content": ""} for id in lost)
        yield snapshot([*self._earlier, *reply, *emptied])

    def _frames_of(self, event: Event, calls: Sequence[Call]) -> Iterator[Json]:
        kept = len(self._events)
        while kept and isinstance(last := self._events[kept - 1], Piece):
            if not restarts(event, last.position.attempt):
                break
            kept -= 1
        if kept < len(self._events):
            del self._events[kept:]
            yield from self._snapshot()
        if isinstance(event, Piece):
            yield from self._piece(event)
            return
        yield from self._end_part()
        match event:
            case ToolCallEvent():
                yield self._start_call(calls[0], step_id(self._reply_id, event.position))
                if calls[0].shows_arguments(self._reveal):
                    yield from self._end_calls(calls)
            case WaitingEvent():
                for call in calls:
                    if call.is_the_users and "tools" not in self._reveal:
                        if call.id not in self._open_calls:
                            yield self._start_call(call)  # The client replaces its arguments.
                        yield from self._end_calls([call])
            case ToolResultEvent() | EndEvent():
                yield from self._end_calls(calls)
                for call in calls:
                    result = result_of(call, event, self._reveal)
                    yield {"type": "TOOL_CALL_RESULT", "messageId": result.pop("id"), **result}
                if isinstance(event, EndEvent):
                    yield self._end(event)

    def _piece(self, event: Piece) -> Iterator[Json]:
        role = "assistant" if isinstance(event, TextEvent) else "reasoning"
        if not event.text or (role == "reasoning" and "reasoning" not in self._reveal):
            return
        id = step_id(self._reply_id, event.position, role)
        kind = "TEXT" if role == "assistant" else "REASONING"
        if self._part != (role, id):
            yield from self._end_part()
            self._part = role, id
            if role == "reasoning":
                self._reasoning_ids[id] = None
                yield {"type": "REASONING_START", "messageId": id}
            yield {"type": f"{kind}_MESSAGE_START", "messageId": id, "role": role}
        yield {"type": f"{kind}_MESSAGE_CONTENT", "messageId": id, "delta": event.text}

    def _end_part(self) -> Iterator[Json]:
        match self._part:
            case ("assistant", id):
                yield {"type": "TEXT_MESSAGE_END", "messageId": id}
            case ("reasoning", id):
                yield {"type": "REASONING_MESSAGE_END", "messageId": id}
                yield {"type": "REASONING_END", "messageId": id}
        self._part = None

    def _start_call(self, call: Call, parent: str | None = None) -> Json:
        self._open_calls[call.id] = call
        frame = {"type": "TOOL_CALL_START", "toolCallId": call.id, "toolCallName": call.name}
        return frame | ({"parentMessageId": parent} if parent else {})

    def _end_calls(self, calls: Iterable[Call]) -> Iterator[Json]:
        for call in calls:
            if self._open_calls.pop(call.id, None):
                arguments = arguments_of(call, self._reveal)
                yield {"type": "TOOL_CALL_ARGS", "toolCallId": call.id, "delta": arguments}
                yield {"type": "TOOL_CALL_END", "toolCallId": call.id}

    def _ask_user(self, calls: Sequence[Call]) -> Iterator[Json]:
        yield from self._end_part()
        yield from self._end_calls(list(self._open_calls.values()))
        if interrupts := [_interrupt(call) for call in calls if not call.is_run_by_client]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        else:
            outcome = {"type": "success", "pendingToolCallIds": [call.id for call in calls]}
        yield self._finish(outcome, {"status": TurnStatus.WAITING})

    def _end(self, end: EndEvent) -> Json:
        if end.reply is not None:
            metadata = {"status": end.status, "finishReason": end.reply.finish_reason}
            return self._finish({"type": "success"}, metadata)
        if end.error is None or end.status is TurnStatus.CANCELLED:
            is_answered = end.status is TurnStatus.COMPLETED
            outcome = {"type": "success" if is_answered else "cancelled"}
            return self._finish(outcome, {"status": end.status})
        error = to_api_error(end.error)
        return self._fail(error.message, error.code)

    def _finish(self, outcome: Json, metadata: Json) -> Json:
        self.is_done = True
        return {"type": "RUN_FINISHED", **self._run, "outcome": outcome, "metadata": metadata}

    def _fail(self, why: str, code: str) -> Json:
        self.is_done = True
        return {"type": "RUN_ERROR", "message": why, "code": code}


def _interrupt(call: Call) -> Json:
    assert call.pending is not None
    return {
        "id": call.pending.id,
        "reason": "tool_call",
        "message": f"Allow {call.name}?",
        "toolCallId": call.id,
        "responseSchema": APPROVAL_SCHEMA,
        "expiresAt": call.pending.expires_at.isoformat(),
    }
