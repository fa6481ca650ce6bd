"""Read OpenAI-style messages, the form in which callers hand over a conversation."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from runtime.errors import InvalidInputError
from runtime.memory.speakers import to_author
from runtime.validation import check_choice, check_text, encode_json, encode_metadata, join_text
from runtime.values.attachments import Attachment, attach, check_attachments
from runtime.values.limits import Limits
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.records import NewMessage, to_stamp

MAX_MESSAGES = 100_000
_SPEAKERS = (Role.USER, Role.ASSISTANT)
_OTHER_ROLES = {"developer": Role.SYSTEM, "function": Role.TOOL}


def parse_with_attachments(
    messages: Sequence[Mapping[str, Any]], attachments: object, limits: Limits
) -> list[NewMessage]:
    """Give `attachments` to the last user message, and hold every message's to the limits."""
    parsed = parse_messages(messages, limits.max_message_bytes)
    if added := check_attachments(attachments, limits):
        asks = [at for at, each in enumerate(parsed) if each.content.role is Role.USER]
        if not asks:
            raise InvalidInputError("attachments go with the last user message, and there is none.")
        last = parsed[asks[-1]]
        parsed[asks[-1]] = last._replace(
            content=attach(last.content, added), attachments=last.attachments + added
        )
    for index, message in enumerate(parsed):
        try:
            check_attachments(message.attachments or None, limits)
        except InvalidInputError as error:
            raise InvalidInputError(f"messages[{index}]: {error}") from None
    return parsed


def with_author(messages: Sequence[NewMessage], author: str | None) -> list[NewMessage]:
    """Give `author` to the user's and the assistant's messages that have none."""
    return [
        each._replace(content=replace(each.content, author=author))
        if author and each.content.role in _SPEAKERS and not each.content.author
        else each
        for each in messages
    ]


def parse_messages(messages: Sequence[Mapping[str, Any]], max_bytes: int) -> list[NewMessage]:
    if not isinstance(messages, list | tuple):
        raise InvalidInputError("messages must be a list of {'role': ..., 'content': ...}.")
    if len(messages) > MAX_MESSAGES:
        raise InvalidInputError(f"One call takes at most {MAX_MESSAGES} messages. Split the list.")
    parsed = []
    for index, message in enumerate(messages):
        try:
            parsed.append(parse_message(message, max_bytes))
        except InvalidInputError as error:
            raise InvalidInputError(f"messages[{index}]: {error}") from None
    return parsed


def parse_message(message: Mapping[str, Any], max_bytes: int) -> NewMessage:
    """Fields that we do not know, such as those in an SDK's dump, are passed over."""
    if not isinstance(message, Mapping):
        raise InvalidInputError(f"A message must be a mapping, not {type(message).__name__}.")
    name = message.get("role")
    name = name.lower() if isinstance(name, str) else name
    role = check_choice(
        "role", _OTHER_ROLES.get(name, name) if isinstance(name, str) else name, Role
    )
    calls = message.get("tool_calls") or ()
    if (function := message.get("function_call")) and isinstance(calls, list | tuple):
        calls = _with_function_call(calls, function, role, max_bytes)
    if "content" not in message and not calls:
        raise InvalidInputError("It has no content.")
    if calls and (role is not Role.ASSISTANT or not isinstance(calls, list | tuple)):
        raise InvalidInputError("tool_calls must be a list, on an assistant's message.")
    call_id = message.get("tool_call_id") if role is Role.TOOL else None
    if name == "function":
        call_id = _function_call_id(message.get("name"), max_bytes)
    text, files = _content(message.get("content"), max_bytes)
    if files and role not in (Role.USER, Role.TOOL):
        raise InvalidInputError("Only a user's message or a tool's result can have attachments.")
    content = PromptMessage(
        role,
        check_text("content", text, max_bytes),
        tuple(_tool_call(call, max_bytes) for call in calls),
        None if call_id is None else check_text("tool_call_id", call_id, max_bytes),
        author=to_author(message.get("name")) if role in _SPEAKERS else None,
    )
    if calls and len({call.id for call in content.tool_calls}) < len(calls):
        raise InvalidInputError("Two of its tool calls have the same id.")
    metadata = encode_metadata(message.get("metadata"), max_bytes)
    return NewMessage(attach(content, files), _stamp(message.get("created_at")), metadata, files)


def _content(content: Any, max_bytes: int) -> tuple[Any, tuple[Attachment, ...]]:
    if not isinstance(content, list | tuple):
        return "" if content is None else content, ()
    parts = [_part(part) for part in content]
    text = join_text("content", [part for part in parts if isinstance(part, str)], max_bytes)
    return text, tuple(part for part in parts if isinstance(part, Attachment))


def _part(part: Any) -> str | Attachment:
    match part:
        case Attachment():
            return part
        case {"text": str(text)}:
            return text
        case {"image_url": {"url": url}} | {"image_url": str(url)}:
            return Attachment.from_data_url(url)
        case {"file": {"file_data": url, **rest}} | {"file_data": url, **rest}:
            name: Any = rest.get("filename")
            return Attachment.from_data_url(url, name=name)
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    raise InvalidInputError(
        f"content has a part of type {kind!r:.40}. Only text, and images and PDFs in data URLs, "
        "are taken."
    )


def _with_function_call(
    calls: Sequence[Any], function: Any, role: Role, max_bytes: int
) -> Sequence[Any]:
    """Add OpenAI's older form of a call, unless it only repeats one of `calls`."""
    if role is not Role.ASSISTANT or not isinstance(function, Mapping):
        raise InvalidInputError(
            "function_call must be {'name': ..., 'arguments': ...}, on an assistant's message."
        )
    if any(_tool_call(call, max_bytes).name == function.get("name") for call in calls):
        return calls
    call_id = _function_call_id(function.get("name"), max_bytes)
    return [*calls, {"id": call_id, "function": function}]


def _function_call_id(name: Any, max_bytes: int) -> str:
    """Only the name ties an older call to its result, which may come in a later `append`."""
    name = check_text("A function's name", name, max_bytes)
    return f"call_{hashlib.blake2b(name.encode(), digest_size=8).hexdigest()}"


def _tool_call(call: Any, max_bytes: int) -> ToolCall:
    try:
        function = call["function"]
        arguments = function.get("arguments") or "{}"
        fields = call["id"], function["name"]
    except (KeyError, TypeError, AttributeError):
        raise InvalidInputError(
            "A tool call must be {'id': ..., 'function': {'name': ..., 'arguments': ...}}."
        ) from None
    name = "A field of a tool call"
    if not isinstance(arguments, str):
        arguments = encode_json(name, arguments, max_bytes)
    return ToolCall(*(check_text(name, each, max_bytes) for each in (*fields, arguments)))


def _stamp(moment: Any) -> int | None:
    if moment is None:
        return None
    try:
        if isinstance(moment, str):
            moment = datetime.fromisoformat(moment)
        elif type(moment) in (int, float):
            moment = datetime.fromtimestamp(moment, UTC)
        return to_stamp(moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (AttributeError, ValueError, OverflowError, OSError):
        raise InvalidInputError(
            "created_at must be a datetime, an ISO 8601 text, or seconds since 1970."
        ) from None
