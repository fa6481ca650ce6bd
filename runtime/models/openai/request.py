"""Render a Chat Completions request. The same prompt always gives the same bytes."""

import re
from collections.abc import Mapping
from typing import Any

from runtime.models.files import data_url, move_files_out_of_results, pdf_name
from runtime.models.history import portable
from runtime.models.strict_schema import openai_format
from runtime.models.wire import dump
from runtime.values.attachments import Blobs
from runtime.values.messages import AttachmentRef, PromptMessage, Role, ToolCall
from runtime.values.model import Prompt, ToolSpec

_CAP_FIELDS = ("max_tokens", "max_completion_tokens")
# These hosts' reasoning models need max_completion_tokens. Other servers may know only max_tokens.
_NEW_CAP_HOSTS = (".api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com")
_ANY_ID = re.compile(".+", re.DOTALL)  # Some servers keep state in an id, so it stays if it can.
_OPENAI_ID = re.compile(".{1,40}")
_MISTRAL_ID = re.compile("[a-zA-Z0-9]{9}")


def fixed_fields(
    host: str, max_tokens: int | None, options: Mapping[str, Any], extra_body: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the fields that every request of a model has."""
    fields = {**options, "stream": True}
    if extra_body.get("stream", True):
        fields["stream_options"] = {"include_usage": True}
    if all(extra_body.get(name) is None for name in _CAP_FIELDS):
        is_new = f".{host}".endswith(_NEW_CAP_HOSTS)
        fields["max_completion_tokens" if is_new else "max_tokens"] = max_tokens
    return {name: value for name, value in {**fields, **extra_body}.items() if value is not None}


def with_tools(fields: Mapping[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a copy of `fields` with `tools` after any that `extra_body` gave."""
    body = dict(fields)
    if tools:
        body["tools"] = [*fields.get("tools", ()), *tools]
    elif "tools" not in body:
        # Servers refuse these where there is no tool, as in a call that writes a summary.
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
    return body


def render(prompt: Prompt, fields: Mapping[str, Any], author: str, host: str) -> str:
    body = with_tools(fields, [*map(_tool, prompt.tools)])
    if prompt.output is not None:
        wanted = {"type": "json_schema", "json_schema": openai_format(prompt.output)}
        body.setdefault("response_format", wanted)
    messages, blobs = move_files_out_of_results(prompt.messages), prompt.attachments
    pairs = zip(messages, portable(messages, _id_form(host)), strict=True)
    body["messages"] = [_message(message, written, author, blobs) for written, message in pairs]
    return dump(body)


def _id_form(host: str) -> re.Pattern[str]:
    if f".{host}".endswith(_NEW_CAP_HOSTS):
        return _OPENAI_ID
    return _MISTRAL_ID if host.endswith(".mistral.ai") else _ANY_ID


def _tool(tool: ToolSpec) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": dict(tool.parameters),
        },
    }


def _message(
    message: PromptMessage, written: PromptMessage, author: str, blobs: Blobs
) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.attachments:
        text = [{"type": "text", "text": message.text}] if message.text.strip() else []
        wire["content"] = [*(_file(ref, blobs) for ref in message.attachments), *text]
    if message.role == Role.TOOL:
        wire["tool_call_id"] = message.tool_call_id
    own = message.opaque if message.opaque and message.opaque.get("author") == author else {}
    if message.tool_calls:
        wire["content"] = message.text or None
        extras = (own.get("calls", {}).get(call.id) for call in written.tool_calls)
        wire["tool_calls"] = list(map(_call, message.tool_calls, extras))
        if message.reasoning and "reasoning_field" in own:
            wire[own["reasoning_field"]] = message.reasoning
    if "extra_content" in own:
        wire["extra_content"] = own["extra_content"]
    return wire


def _file(ref: AttachmentRef, blobs: Blobs) -> dict[str, Any]:
    if ref.is_image:
        return {"type": "image_url", "image_url": {"url": data_url(ref, blobs)}}
    return {"type": "file", "file": {"filename": pdf_name(ref), "file_data": data_url(ref, blobs)}}


def _call(call: ToolCall, extra_content: Any) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    wire = {"id": call.id, "type": "function", "function": function}
    if extra_content:
        wire["extra_content"] = extra_content
    return wire
