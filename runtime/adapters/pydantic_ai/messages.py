"""A session's turns as Pydantic AI's messages.

A turn keeps each response and each later request in that form, which has what the transcript
lacks, such as sealed reasoning. The question and all files come from the transcript alone, so that
no bytes and no recalled text are stored twice. So does all of a turn that kept nothing.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import BinaryContent, ToolReturn
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from runtime import Attachment, InvalidInputError, PromptMessage, PromptTurn, Role, TurnContext
from runtime.adapters.base import joined_turns

_STATE = "pydantic_ai"


def keep(turn: TurnContext, message: ModelMessage) -> None:
    if isinstance(message, ModelRequest):
        # The instructions are made anew for each request.
        parts = [part for part in message.parts if not _has_bytes(part)]
        message = replace(message, parts=parts, instructions=None)
    [value] = ModelMessagesTypeAdapter.dump_python([message], mode="json")
    turn.keep(_STATE, {name: field for name, field in value.items() if field is not None})


def _has_bytes(part: ModelRequestPart) -> bool:
    if not isinstance(part, ToolReturnPart | UserPromptPart):
        return False
    return any(isinstance(item, BinaryContent) for item in _items(part.content))


def _items(content: Any) -> Sequence[Any]:
    return content if isinstance(content, list | tuple) else [content]


async def content_of(turn: TurnContext, message: PromptMessage) -> str | list[Any]:
    """Return a question or a tool's result with its files."""
    if not message.attachments:
        return message.text
    content: list[Any] = [message.text] if message.text else []
    for ref in message.attachments:
        data = await turn.attachment(ref)
        content.append(BinaryContent(data, media_type=ref.media_type) if data else ref.placeholder)
    return content


def to_result(value: Any) -> Any:
    """Return what a tool returned, in the form that `TurnContext.finish_call` takes."""
    if isinstance(value, ToolReturn):
        more = _items(value.content) if value.content else ()
        value = [value.return_value, *more] if more else value.return_value
    if not any(isinstance(item, BinaryContent) for item in _items(value)):
        return value
    return [_to_attachment(i) if isinstance(i, BinaryContent) else i for i in _items(value)]


def _to_attachment(file: BinaryContent) -> Attachment | str:
    try:
        return Attachment(file.data, file.media_type)
    except InvalidInputError:
        return f"[A file of the type {file.media_type}, which was not stored.]"


async def history_of(turn: TurnContext) -> list[ModelMessage]:
    """Return the earlier turns, and this one up to the response that began its latest round."""
    *past, current = joined_turns(turn)
    history = [message for each in past for message in await _messages_of(turn, each)]
    if turn.calls:
        history += await _messages_of(turn, current)
        while not (isinstance(last := history[-1], ModelResponse) and last.tool_calls):
            history.pop()
    return history


async def _messages_of(turn: TurnContext, source: PromptTurn) -> list[ModelMessage]:
    readable = [message async for message in _from_transcript(turn, source.messages)]
    kept = ModelMessagesTypeAdapter.validate_python(source.kept(_STATE))
    rounds = list(_rounds_of(readable))
    messages = [readable[0]]
    lacks_reply = source.number != turn.number
    for at, message in enumerate(kept):
        messages.append(message)
        if not isinstance(message, ModelResponse):
            continue
        if not rounds:
            lacks_reply = False
            continue
        calls, results = rounds[0]
        if calls <= {call.tool_call_id for call in message.tool_calls}:
            del rounds[0]
            later = kept[at + 1].parts if at + 1 < len(kept) else ()
            answered = {part.tool_call_id for part in later if isinstance(part, ToolReturnPart)}
            if missing := [part for part in results if part.tool_call_id not in answered]:
                messages.append(ModelRequest(missing))
    # Another kind of agent may have made some of the turn's attempts.
    return readable if rounds or lacks_reply else messages


def _rounds_of(messages: Sequence[ModelMessage]) -> Iterator[tuple[set[str], list[ToolReturnPart]]]:
    """Give the ids of each round's calls, and their results."""
    for at, message in enumerate(messages):
        if isinstance(message, ModelResponse) and message.tool_calls:
            later = messages[at + 1].parts if at + 1 < len(messages) else ()
            results = [part for part in later if isinstance(part, ToolReturnPart)]
            yield {call.tool_call_id for call in message.tool_calls}, results


async def _from_transcript(
    turn: TurnContext, messages: Sequence[PromptMessage]
) -> AsyncIterator[ModelMessage]:
    names: dict[str | None, str] = {}
    request: list[ModelRequestPart] = []
    for message in messages:
        if message.role is Role.USER:
            request.append(UserPromptPart(await content_of(turn, message)))
        elif message.role is Role.TOOL:
            request.append(
                ToolReturnPart(
                    names[message.tool_call_id],
                    await content_of(turn, message),
                    message.tool_call_id or "",
                    outcome="failed" if message.is_error else "success",
                )
            )
        else:
            if request:
                yield ModelRequest(request)
                request = []
            names = {call.id: call.name for call in message.tool_calls}
            parts: list[ModelResponsePart] = [TextPart(message.text)] if message.text else []
            parts += [ToolCallPart(c.name, c.arguments, c.id) for c in message.tool_calls]
            yield ModelResponse(parts)
    if request:
        yield ModelRequest(request)
