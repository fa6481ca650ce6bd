"""Render a Responses request. The same prompt always gives the same bytes.

A reply is a list of items, and the model that wrote it wants them back as they were. The reader
keeps their *layout* in the message's `opaque`: each reasoning item whole, and of each message and
call only what the `PromptMessage` lacks. A server that stores nothing has two rules. A reasoning
item needs its sealed content and the item that followed it. And an item may have its id only if the
reasoning before it is there too.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runtime.models.files import data_url, pdf_name
from runtime.models.history import portable
from runtime.models.openai.request import with_tools
from runtime.models.strict_schema import openai_format
from runtime.models.wire import dump, parse
from runtime.values.attachments import Blobs
from runtime.values.messages import AttachmentRef, PromptMessage, Role, ToolCall
from runtime.values.model import Prompt, ToolSpec

Item = dict[str, Any]

# Stands between the texts of two items in one reply.
SEPARATOR = "\n\n"
_ID_FORM = re.compile(".{1,64}")
_STALE_MARK = "earlier_reasoning_is_stale"


def render(prompt: Prompt, fields: Mapping[str, Any], author: str) -> str:
    body = with_tools(fields, [*map(_tool, prompt.tools)])
    if prompt.output is not None:
        wanted = {"type": "json_schema", **openai_format(prompt.output)}
        body["text"] = {"format": wanted, **body.get("text", {})}
    items: list[Item] = []
    for message in portable(prompt.messages, _ID_FORM):
        if message.role == Role.ASSISTANT:
            own = message.opaque or {}
            own = own if own.get("author") == author else {}
            if own.get(_STALE_MARK):
                items = _without_reasoning(items)
            items += _reply(message, own.get("items", ()))
        elif message.role == Role.TOOL:
            items.append(_result(message, prompt.attachments))
        else:
            items.append(_message(message.role, _content(message, prompt.attachments)))
    body["input"] = items
    return dump(body)


def without_reasoning(request: str) -> str | None:
    """Return `request` with no reasoning items, or None if it has none."""
    body = parse(request)
    items = _without_reasoning(body["input"])
    return dump({**body, "input": items}) if len(items) < len(body["input"]) else None


def mark_earlier_reasoning_stale(reply: PromptMessage, author: str) -> PromptMessage:
    """Note in `reply` that the reasoning before it was refused, so that no later call sends it."""
    return replace(reply, opaque={**(reply.opaque or {}), "author": author, _STALE_MARK: True})


def _without_reasoning(items: Sequence[Item]) -> list[Item]:
    return [_without_id(item) for item in items if item["type"] != "reasoning"]


def _without_id(item: Item) -> Item:
    if item["type"] == "message" and "id" in item:
        return _message(Role.ASSISTANT, item["content"][0]["text"], item.get("phase"))
    return {name: value for name, value in item.items() if name != "id"}


def _tool(tool: ToolSpec) -> Item:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": {"type": "object", "properties": {}, **tool.parameters},
        # This API is strict by default, which makes every optional parameter a required one.
        "strict": False,
    }


def _message(role: Role, content: str | list[Item], phase: str | None = None) -> Item:
    # `type` is optional, but llama.cpp refuses an assistant's message without it.
    item = {"type": "message", "role": role, "content": content}
    return {**item, "phase": phase} if phase else item


def _content(message: PromptMessage, blobs: Blobs) -> str | list[Item]:
    if not message.attachments:
        return message.text
    text = [{"type": "input_text", "text": message.text}] if message.text.strip() else []
    return [*(_file(ref, blobs) for ref in message.attachments), *text]


def _file(ref: AttachmentRef, blobs: Blobs) -> Item:
    if ref.is_image:
        return {"type": "input_image", "image_url": data_url(ref, blobs), "detail": "auto"}
    return {"type": "input_file", "filename": pdf_name(ref), "file_data": data_url(ref, blobs)}


def _result(message: PromptMessage, blobs: Blobs) -> Item:
    output = _content(message, blobs)
    return {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}


def _reply(message: PromptMessage, layout: Sequence[Item]) -> Iterator[Item]:
    if not _describes(layout, message):
        if message.text.strip():
            yield _message(Role.ASSISTANT, message.text)
        yield from map(_call, message.tool_calls)
        return
    start, calls = 0, iter(message.tool_calls)
    for entry in layout:
        if entry["type"] == "reasoning":
            yield entry
        elif entry["type"] == "function_call":
            yield {**_call(next(calls)), **entry}
        else:
            text = message.text[start : start + entry["length"]]
            start += len(text) + len(SEPARATOR)
            item = _message(Role.ASSISTANT, text, entry.get("phase"))
            if "id" in entry:
                content = [{"type": "output_text", "text": text, "annotations": []}]
                item |= {"id": entry["id"], "status": "completed", "content": content}
            if not entry.get("is_blank"):
                yield item


def _describes(layout: Sequence[Item], message: PromptMessage) -> bool:
    """Whether the message is still as it was written. It may have been cut, or merged."""
    lengths = [entry["length"] for entry in layout if entry["type"] == "message"]
    length = sum(lengths) + len(SEPARATOR) * max(len(lengths) - 1, 0)
    calls = sum(entry["type"] == "function_call" for entry in layout)
    return (length, calls) == (len(message.text), len(message.tool_calls))


def _call(call: ToolCall) -> Item:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }
