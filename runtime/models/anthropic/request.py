"""Render a Messages request. The same prompt always gives the same bytes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runtime.models.anthropic.prefix import Block, Prefix
from runtime.models.history import portable
from runtime.models.wire import dump, parse
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Prompt, ToolSpec

_ID_FORM = re.compile("[a-zA-Z0-9_-]+")
_NOT_IN_A_NAME = re.compile("[^a-zA-Z0-9_-]")
_MAX_NAME = 64
_MAX_MARKS = 4
# A request must begin and end with the user, and no text may be blank.
_FILLER = "(continue)"


def render(prompt: Prompt, fields: Mapping[str, Any], author: str, *, cache: bool) -> str:
    body = dict(fields)
    _add_tools(body, prompt)
    system = [m.text for m in prompt.messages if m.role == Role.SYSTEM and m.text.strip()]
    if system:
        body["system"] = [_text(text) for text in system]
    messages: list[Block] = []
    body["messages"] = messages
    prefix = Prefix(body)
    for message in portable(prompt.messages, _ID_FORM):
        if message.role == Role.ASSISTANT:
            if not messages:
                _append(messages, "user", [_text(_FILLER)])
            own = message.opaque or {}
            is_bound = own.get("author") == author and own.get("seal") == prefix.seal(message)
            _append(messages, "assistant", [*_reply(message, own["blocks"] if is_bound else ())])
        elif message.role == Role.TOOL:
            _append(messages, "user", [_result(message)])
        elif message.role == Role.USER:
            _append(messages, "user", [_text(message.text if message.text.strip() else _FILLER)])
    if not messages or messages[-1]["role"] != "user":
        _append(messages, "user", [_text(_FILLER)])
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled" and _is_unthought(messages):
        del body["thinking"]
    if cache:
        _mark(body, _MAX_MARKS - dump(dict(fields)).count('"cache_control":'))
    return dump(body)


def _add_tools(body: dict[str, Any], prompt: Prompt) -> None:
    tools = [*body.pop("tools", ()), *map(_tool, prompt.tools)]
    if not tools:
        body.pop("tool_choice", None)
        # Calls in the history need tools in the request, though none may be called now.
        names = {_name(call): None for message in prompt.messages for call in message.tool_calls}
        tools = [_tool(ToolSpec(name, "Not available now.", {})) for name in names]
        if tools:
            body["tool_choice"] = {"type": "none"}
    if tools:
        body["tools"] = tools


def _tool(tool: ToolSpec) -> Block:
    schema = {"type": "object", **tool.parameters}
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _append(messages: list[Block], role: str, blocks: list[Block]) -> None:
    if messages and messages[-1]["role"] == role:
        messages[-1]["content"] += blocks
    elif blocks:
        messages.append({"role": role, "content": blocks})


def _reply(message: PromptMessage, layout: Sequence[Block]) -> Iterator[Block]:
    """`layout` has the thinking blocks whole, and the places of the text and calls among them."""
    text, calls = message.text, iter(message.tool_calls)
    for block in layout:
        if block["type"] == "text":
            piece, text = text[: block["length"]], text[block["length"] :]
            if piece.strip():
                yield _text(piece)
        elif block["type"] != "tool_use":
            yield dict(block)
        elif call := next(calls, None):
            yield _use(call)
    if text.strip():
        yield _text(text)
    yield from map(_use, calls)


def _text(text: str) -> Block:
    return {"type": "text", "text": text}


def _name(call: ToolCall) -> str:
    return _NOT_IN_A_NAME.sub("_", call.name)[:_MAX_NAME] or "_"


def _use(call: ToolCall) -> Block:
    arguments = parse(call.arguments)
    try:
        dump(arguments)
    except ValueError:  # A number such as 1e999 is JSON, but no float.
        arguments = {}
    return {"type": "tool_use", "id": call.id, "name": _name(call), "input": arguments}


def _result(message: PromptMessage) -> Block:
    block = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.text}
    return {**block, "is_error": True} if message.is_error else block


def _is_unthought(messages: list[Block]) -> bool:
    """Whether a tool loop is under way that began with no thinking, and so must go on without."""
    first = None
    for message in reversed(messages):
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            first = kind
        elif kind != "tool_result":
            break
    return first in ("text", "tool_use")


def _mark(body: dict[str, Any], count: int) -> None:
    """Mark the end of this request, the end of the last, and the parts that sessions share."""
    asked = [message["content"] for message in body["messages"] if message["role"] == "user"]
    places = [asked[-1], body.get("system"), *asked[-2:-1], body.get("tools")]
    for blocks in [*filter(None, places)][: max(count, 0)]:
        blocks[-1] = {"cache_control": {"type": "ephemeral"}, **blocks[-1]}
