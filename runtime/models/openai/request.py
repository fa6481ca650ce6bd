"""Render a Chat Completions request. The same prompt always gives the same bytes."""

from collections.abc import Mapping
from typing import Any

from runtime.models.wire import dump, is_object
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Prompt, ToolSpec

_CAP_FIELDS = ("max_tokens", "max_completion_tokens")
# Their reasoning models refuse max_tokens. Several other servers know nothing else.
_NEW_CAP_HOSTS = (".api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com")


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


def render(prompt: Prompt, fields: Mapping[str, Any], author: str) -> str:
    body = dict(fields)
    if prompt.tools:
        body["tools"] = [*fields.get("tools", ()), *map(_tool, prompt.tools)]
    elif "tools" not in body:
        # Servers refuse these where there is no tool, as in a call that writes a summary.
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
    body["messages"] = [_message(message, author) for message in prompt.messages]
    return dump(body)


def _tool(tool: ToolSpec) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": dict(tool.parameters),
        },
    }


def _message(message: PromptMessage, author: str) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.role == Role.TOOL:
        wire["tool_call_id"] = message.tool_call_id
    own = message.opaque if message.opaque and message.opaque.get("author") == author else {}
    if message.tool_calls:
        wire["content"] = message.text or None
        wire["tool_calls"] = [_call(call, own.get("calls", {})) for call in message.tool_calls]
        if message.reasoning and "reasoning_field" in own:
            wire[own["reasoning_field"]] = message.reasoning
    if "extra_content" in own:
        wire["extra_content"] = own["extra_content"]
    return wire


def _call(call: ToolCall, extras: Mapping[str, Any]) -> dict[str, Any]:
    # Servers parse replayed arguments, and would refuse every later turn for one bad call.
    arguments = call.arguments if is_object(call.arguments) else "{}"
    wire = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
    if call.id in extras:
        wire["extra_content"] = extras[call.id]
    return wire
