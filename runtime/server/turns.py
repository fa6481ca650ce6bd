"""The routes of turns that outlive a request, and their resumable events."""

from collections.abc import AsyncGenerator, AsyncIterator, Container
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response

from runtime import (
    ClosedError,
    Event,
    InvalidInputError,
    ReasoningEvent,
    StorageError,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    Turn,
)
from runtime.server.caller import Admitted, RequestId, UntilSent
from runtime.server.errors import FieldError
from runtime.server.route import report
from runtime.server.sessions import SESSION, Question
from runtime.server.streaming import EventStream, frame, media
from runtime.server.views import CallView, TurnView


class NewTurn(Question):
    on_busy: Literal["queue", "reject", "interrupt"] = "queue"


async def start_turn(
    caller: Admitted, conversation: str, body: NewTurn, request_id: RequestId = None
) -> TurnView:
    """Store the question and start its turn, which goes on whether or not anyone reads it."""
    operation = caller.question("turns", conversation, body.text, request_id)
    return await TurnView.of(await caller.service.start(operation, on_busy=body.on_busy))


async def read_turn(caller: Admitted, conversation: str, number: int) -> TurnView:
    return await TurnView.of(await caller.session(conversation).turn(number))


async def cancel_turn(caller: Admitted, conversation: str, number: int) -> TurnView:
    """Cancel the turn if it is open, and answer once it has ended."""
    turn = await caller.session(conversation).turn(number)
    await turn.cancel()
    return await TurnView.of(turn)


async def stream_events(
    caller: Admitted,
    stack: UntilSent,
    conversation: str,
    number: int,
    after: Annotated[str | None, Header(alias="Last-Event-ID")] = None,
) -> Response:
    """The turn's events: text, reasoning, tool_call, tool_result, and last of all end."""
    service, after = caller.service, after or None
    turn = await caller.session(conversation).turn(number)
    if not turn.status.is_open and await anext(_events(turn, after), None) is None:
        return Response(status_code=204)  # This is what stops an EventSource from reconnecting.
    stack.enter_context(service.streaming())
    return EventStream(_frames(turn, _events(turn, after), service.reveal), service.grace)


def _events(turn: Turn, after: str | None) -> AsyncIterator[Event]:
    try:
        return turn.events(after)
    except InvalidInputError:
        message = "Send the id of an event of this turn, or leave the header out."
        raise FieldError("Last-Event-ID", message) from None


async def _frames(
    turn: Turn, events: AsyncIterator[Event], reveal: Container[str]
) -> AsyncGenerator[bytes]:
    try:
        async for event in events:
            data: dict[str, Any]
            match event:
                case TextEvent():
                    name, data = "text", {"text": event.text}
                case ReasoningEvent() if "reasoning" in reveal:
                    name, data = "reasoning", {"text": event.text}
                case ReasoningEvent():
                    continue
                case ToolCallEvent():
                    name, data = "tool_call", CallView.of(event.call, reveal).model_dump()
                case ToolResultEvent():
                    name, text = "tool_result", event.text if "tools" in reveal else None
                    data = {"call_id": event.call_id, "text": text, "is_error": event.is_error}
                case _:
                    name, data = "end", (await TurnView.of(turn)).model_dump(mode="json")
            data["attempt"] = event.position.attempt
            yield frame(data, name, str(event.position))
    except (ClosedError, StorageError) as error:
        # It was following another process. With no `end`, the client knows to resume.
        report(error)


def add_routes(router: APIRouter) -> None:
    turn = f"{SESSION}/turns/{{number}}"
    router.post(f"{SESSION}/turns", status_code=202)(start_turn)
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
