"""Render a Chat Completions request. The same prompt always gives the same bytes."""

from collections.abc import Mapping
from typing import Any

from runtime.models.files import data_url, move_files_out_of_results, pdf_name
from runtime.models.history import portable
from runtime.models.openai.dialects import Dialect
from runtime.models.strict_schema import openai_format
from runtime.models.wire import dump
from runtime.values.attachments import Blobs
from runtime.values.messages import AttachmentRef, PromptMessage, Role, ToolCall, mend_rounds
from runtime.values.model import Prompt, ToolSpec
from runtime.values.schemas import allow_extra_properties

_CAP_FIELDS = ("max_tokens", "max_completion_tokens")
# What Gemini takes for a call that it did not sign.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def fixed_fields(
    dialect: Dialect,
    max_tokens: int | None,
    options: Mapping[str, Any],
    extra_body: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the fields that every request of a model has."""
    fields = {**options, "stream": True}
    if extra_body.get("stream", True) and dialect.takes_stream_options:
        fields["stream_options"] = {"include_usage": True}
    if all(extra_body.get(name) is None for name in _CAP_FIELDS):
        fields[dialect.cap_field] = max_tokens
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


def render(prompt: Prompt, fields: Mapping[str, Any], author: str, dialect: Dialect) -> str:
    body = with_tools(fields, [_tool(tool, dialect) for tool in prompt.tools])
    if prompt.output is not None:
        wanted = {"type": "json_schema", "json_schema": openai_format(prompt.output)}
        body.setdefault("response_format", wanted)
    messages = [*mend_rounds(move_files_out_of_results(prompt.messages))]
    pairs = zip(messages, portable(messages, dialect.id_form), strict=True)
    body["messages"] = [
        _message(message, written, author, dialect, prompt.attachments)
        for written, message in pairs
    ]
    if dialect.needs_reasoning_content and "tools" in body:
        for wire in body["messages"]:
            if wire["role"] == Role.ASSISTANT:
                wire.setdefault("reasoning_content", "")
    return dump(body)


def _tool(tool: ToolSpec, dialect: Dialect) -> dict[str, Any]:
    copy = dict if dialect.takes_additional_properties else allow_extra_properties
    return {
        "type": "function",
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": copy(tool.parameters),
        },
    }


def _message(
    message: PromptMessage, written: PromptMessage, author: str, dialect: Dialect, blobs: Blobs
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
        extras = [own.get("calls", {}).get(call.id) for call in written.tool_calls]
        if dialect.needs_signature:
            extras[0] = extras[0] or _NO_SIGNATURE
        wire["tool_calls"] = list(map(_call, message.tool_calls, extras))
    if own:
        wire |= _reasoning(message, own, dialect)
        wire |= {name: own[name] for name in ("extra_content", "reasoning_details") if name in own}
    return wire


def _reasoning(message: PromptMessage, own: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Return the fields that give a model its own reasoning, in the place where it sent it."""
    field = own.get("reasoning_field")
    if not field or not message.reasoning:
        return {}
    if field == "content":
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": message.reasoning}]}
        said = [{"type": "text", "text": message.text}] if message.text else []
        return {"content": [thought, *said]}
    return {field: message.reasoning} if dialect.takes_reasoning_content else {}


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
