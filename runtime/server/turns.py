"""The routes of turns that outlive a request, and their resumable events."""

from collections.abc import AsyncGenerator, AsyncIterator, Container
from dataclasses import replace
from typing import Annotated, Any, Literal, assert_never

from fastapi import APIRouter, Header, Response
from pydantic import Field

from runtime import (
    ClosedError,
    DecisionEvent,
    EndEvent,
    Event,
    InvalidInputError,
    ReasoningEvent,
    RestartEvent,
    SessionKey,
    StorageError,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    Turn,
    WaitingEvent,
)
from runtime.server.caller import Admitted, Caller, RequestId, UntilSent, WithOptions
from runtime.server.errors import FieldError
from runtime.server.replies import REPLAYED
from runtime.server.route import report
from runtime.server.service import Service
from runtime.server.sessions import SESSION, Question
from runtime.server.streaming import EventStream, frame, media
from runtime.server.views import AnyTurnView, Body, CallView, PendingView, view_at_end, view_of


class NewTurn(Question):
    on_busy: Literal["queue", "reject", "interrupt", "merge"] = "queue"
    quiet: float | None = Field(None, description="With `merge`, seconds to wait for more.")
    replace: Annotated[int, Field(ge=1)] | None = Field(
        None, description="Send it in place of that turn and all after it."
    )


class Regeneration(Body):
    turn: Annotated[int, Field(ge=1)] | None = Field(None, description="By default, the last.")
    on_busy: Literal["queue", "reject", "interrupt"] = "queue"


_OF_THE_LAST = Regeneration(turn=None)


async def start_turn(
    caller: Admitted,
    conversation: str,
    body: NewTurn,
    response: Response,
    request_id: RequestId = None,
) -> AnyTurnView:
    """Store the question and start its turn, which goes on whether or not anyone reads it."""
    operation = caller.question("turns", conversation, body.text, request_id)
    files = await caller.attachments(body)
    options = caller.options(
        attachments=files,
        author=body.author,
        on_busy=body.on_busy,
        quiet=body.quiet,
        replace=body.replace,
    )
    turn = await caller.service.start(operation, **options)
    return await _started(turn, caller, response)


async def regenerate_turn(
    caller: Admitted,
    conversation: str,
    response: Response,
    body: Regeneration = _OF_THE_LAST,
    request_id: RequestId = None,
) -> AnyTurnView:
    """Start a turn that asks a stored question again, in place of its turn and all after it."""
    operation = replace(caller.question("turns", conversation, "", request_id), messages=())
    options = caller.options(turn=body.turn, on_busy=body.on_busy)
    turn = await caller.service.start(operation, **options)
    return await _started(turn, caller, response)


async def _started(turn: Turn, caller: Caller, response: Response) -> AnyTurnView:
    if turn.is_repeat:
        response.headers[REPLAYED] = "true"
    return await view_of(turn, caller.service.reveal)


async def read_turn(caller: Admitted, conversation: str, number: int) -> AnyTurnView:
    return await view_of(await caller.session(conversation).turn(number), caller.service.reveal)


async def cancel_turn(caller: Admitted, conversation: str, number: int) -> AnyTurnView:
    """Cancel the turn if it is open, and answer once it has ended."""
    turn = await caller.session(conversation).turn(number)
    await turn.cancel()
    return await view_of(turn, caller.service.reveal)


async def stream_events(
    caller: Admitted,
    stack: UntilSent,
    conversation: str,
    number: int,
    after: Annotated[str | None, Header(alias="Last-Event-ID")] = None,
) -> Response:
    """The turn's events: text, reasoning, tool_call, tool_result, waiting, decision and restart.

    The last is end. If the stream closes before that, ask again with `Last-Event-ID`.
    """
    service, after = caller.service, after or None
    session = caller.session(conversation)
    turn = await session.turn(number)
    if not turn.status.is_open and await anext(_events(turn, after), None) is None:
        return Response(status_code=204)  # This is what stops an EventSource from reconnecting.
    stack.enter_context(service.streaming())
    return EventStream(_frames(service, session.key, turn, _events(turn, after)), service.grace)


def _events(turn: Turn, after: str | None) -> AsyncIterator[Event]:
    try:
        return turn.events(after)
    except InvalidInputError:
        message = "Send the id of an event of this turn, or leave the header out."
        raise FieldError("Last-Event-ID", message) from None


async def _frames(
    service: Service, key: SessionKey, turn: Turn, events: AsyncIterator[Event]
) -> AsyncGenerator[bytes]:
    try:
        while True:
            event = await service.next_event(key, turn, events)
            if isinstance(event, ReasoningEvent) and "reasoning" not in service.reveal:
                continue
            name, data = describe(event, service.reveal)
            yield frame(data, name, str(event.position))
    except (StopAsyncIteration, ClosedError):
        pass  # If there was no `end`, the client knows to resume.
    except StorageError as error:
        report(error)


def describe(event: Event, reveal: Container[str]) -> tuple[str, dict[str, Any]]:
    """The name and the data of its server-sent event."""
    name, data = _describe(event, reveal)
    data["attempt"] = event.position.attempt
    return name, data


def _describe(event: Event, reveal: Container[str]) -> tuple[str, dict[str, Any]]:
    match event:
        case TextEvent():
            return "text", {"text": event.text}
        case ReasoningEvent():
            return "reasoning", {"text": event.text}
        case ToolCallEvent():
            return "tool_call", CallView.of(event.call, reveal).model_dump()
        case ToolResultEvent():
            text = event.text if "tools" in reveal else None
            return "tool_result", {
                "call_id": event.call_id,
                "text": text,
                "is_error": event.is_error,
            }
        case WaitingEvent():
            calls = [PendingView.of(each, reveal).model_dump(mode="json") for each in event.calls]
            return "waiting", {"calls": calls}
        case DecisionEvent():
            return "decision", {"id": event.id, "decision": event.decision}
        case RestartEvent():
            return "restart", {}
        case EndEvent():
            return "end", view_at_end(event).model_dump(mode="json")
        case _:
            assert_never(event)


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    turn = f"{SESSION}/turns/{{number}}"
    router.post(f"{SESSION}/turns", status_code=202, dependencies=with_options)(start_turn)
    router.post(f"{SESSION}/regenerate", status_code=202, dependencies=with_options)(
        regenerate_turn
    )
    router.post(f"{turn}/cancel")(cancel_turn)
    router.get(
        f"{turn}/events",
        response_class=Response,
        responses={
            200: media("text/event-stream"),
            204: {"description": "`Last-Event-ID` is that of the last event."},
        },
    )(stream_events)
    router.get(turn)(read_turn)
