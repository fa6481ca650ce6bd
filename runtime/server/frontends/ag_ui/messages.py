"""AG-UI's messages. A reply has the same ones in the history as the client makes of its stream."""

from collections.abc import Container, Iterable
from typing import Any

from runtime import (
    EndEvent,
    Event,
    Message,
    Position,
    ReasoningEvent,
    Role,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from runtime.server.frontends.intents import shown_id
from runtime.server.frontends.replies import HIDDEN_ERROR, NO_RESULT, Call, Calls

Json = dict[str, Any]


def step_id(reply_id: str, position: Position, role: str = "assistant") -> str:
    return f"{reply_id}:{position.message}" + (":reasoning" if role == "reasoning" else "")


def arguments_of(call: Call, reveal: Container[str]) -> str:
    return (call.shows_arguments(reveal) and call.arguments.strip()) or "{}"


def result_of(call: Call, event: ToolResultEvent | EndEvent, reveal: Container[str]) -> Json:
    text, is_error = NO_RESULT, True
    if isinstance(event, ToolResultEvent):
        hidden = HIDDEN_ERROR if event.is_error else ""
        text, is_error = event.text if call.shows_result(reveal) else hidden, event.is_error
    message: Json = {"id": f"{call.id}:result", "role": "tool", "toolCallId": call.id}
    # The protocol's event of a result has no field for an error.
    return {**message, "content": text, "metadata": {"isError": is_error}}


def reply_messages(reply_id: str, events: Iterable[Event], reveal: Container[str]) -> list[Json]:
    """`events` must be compact."""
    messages: dict[str, Json] = {}
    calls, made = Calls(), []

    def step(position: Position, role: str) -> Json:
        id = step_id(reply_id, position, role)
        return messages.setdefault(id, {"id": id, "role": role})

    for event in events:
        about = calls.take(event)
        match event:
            case ReasoningEvent() if "reasoning" not in reveal:
                pass
            case TextEvent() | ReasoningEvent():
                role = "assistant" if isinstance(event, TextEvent) else "reasoning"
                message = step(event.position, role)
                message["content"] = message.get("content", "") + event.text
            case ToolCallEvent():
                made.append((step(event.position, "assistant"), about[0]))
            case ToolResultEvent() | EndEvent():
                results = (result_of(call, event, reveal) for call in about)
                messages |= {result["id"]: result for result in results}
    # Only a later event tells whether a call's arguments may be shown.
    for message, call in made:
        function = {"name": call.name, "arguments": arguments_of(call, reveal)}
        message.setdefault("toolCalls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return list(messages.values())


def said(message: Message, files_url: str) -> Json:
    """Return a user's or a system's message."""
    shown: Json = {"id": shown_id(message), "role": message.role.value, "content": message.text}
    if message.author:
        shown["name"] = message.author
    if message.attachments and message.role is Role.USER:
        shown["content"] = [{"type": "text", "text": message.text}] if message.text else []
        for file in message.attachments:
            source = {"type": "url", "value": f"{files_url}/{file.id}", "mimeType": file.media_type}
            kind = "image" if file.media_type.startswith("image/") else "document"
            named = {"metadata": {"filename": file.name}} if file.name else {}
            shown["content"].append({"type": kind, "source": source, **named})
    return shown
