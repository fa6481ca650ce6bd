"""The server's side of Anthropic's Messages. This module does no I/O."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runtime.testing.anthropic_rules import blocks, request_faults, sign
from runtime.testing.faults import HttpError
from runtime.testing.files import ReceivedFiles
from runtime.testing.script import ReplyPart
from runtime.testing.strict import is_json_object, prompt_faults
from runtime.testing.wire import STREAM_END, event, response, to_json
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Completion, Prompt, ToolSpec

_IDENTITY = {"id": "msg_scripted", "type": "message", "role": "assistant", "model": "scripted"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicFormat:
    """The `ProviderFormat` of /v1/messages."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self._content: list[dict[str, Any]] = []

    def has_api_key(self, headers: Mapping[str, str], key: str) -> bool:
        return headers.get("x-api-key") == key or headers.get("authorization") == f"Bearer {key}"

    def read_prompt(self, strict: bool) -> Prompt:
        body = self._body
        system = _join(body.get("system"), "text")
        messages = [PromptMessage(Role.SYSTEM, system)] if system else []
        files = ReceivedFiles()
        messages += [each for message in body["messages"] for each in _read_message(message, files)]
        tools = (
            ToolSpec(tool["name"], tool.get("description", ""), tool.get("input_schema", {}))
            for tool in body.get("tools") or ()
        )
        may_call = (body.get("tool_choice") or {}).get("type") != "none"
        prompt = Prompt(tuple(messages), tuple(tools) if may_call else (), attachments=files.blobs)
        if strict and (faults := [*request_faults(body), *prompt_faults(prompt)]):
            raise ValueError(" ".join(faults))
        return prompt

    def encode_part(self, part: ReplyPart) -> bytes:
        if isinstance(part, ToolCall):
            data = self._open_block(
                {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            )
            if is_json_object(part.arguments):
                self._content[-1]["input"] = json.loads(part.arguments)
            return data + self._delta("input_json_delta", partial_json=part.arguments)
        kind, text = ("text", part) if isinstance(part, str) else ("thinking", part.text)
        is_open = self._content and self._content[-1]["type"] == kind
        data = b"" if is_open else self._open_block({"type": kind, kind: ""})
        self._content[-1][kind] += text
        return data + self._delta(f"{kind}_delta", **{kind: text})

    def encode_stream_end(self, completion: Completion) -> bytes:
        stop, usage = _stop_and_usage(completion)
        ending = _event("message_delta", delta=stop, usage=usage) + _event("message_stop")
        return self._close_block() + ending + STREAM_END

    def encode_json_response(self, completion: Completion) -> bytes:
        self._close_block()
        stop, usage = _stop_and_usage(completion)
        message = {**_IDENTITY, "content": self._content, **stop, "usage": usage}
        return response(200, to_json(message), {})

    def translate_error(self, error: HttpError) -> HttpError:
        assert isinstance(error.body, Mapping)
        # Keep OpenAI's `code`. Anthropic tells some kinds of error apart only by their messages,
        # and a script's message can be anything.
        fields = {**error.body["error"], "type": _ERROR_TYPES.get(error.status, "api_error")}
        return replace(error, body={"type": "error", "error": fields})

    def encode_error_event(self, body: bytes) -> bytes:
        return event(body, "error")

    def _open_block(self, block: dict[str, Any]) -> bytes:
        data = self._close_block()
        data += _event("content_block_start", index=len(self._content), content_block=block)
        self._content.append(block)
        return data

    def _delta(self, kind: str, **fields: str) -> bytes:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=len(self._content) - 1, delta=delta)

    def _close_block(self) -> bytes:
        """Return the events that close the open block, or begin the message if there is none."""
        if not self._content:
            usage = {"input_tokens": 0, "output_tokens": 0}
            return _event("message_start", message={**_IDENTITY, "content": [], "usage": usage})
        block, data = self._content[-1], b""
        if block["type"] == "thinking":
            block["signature"] = sign(self._body, len(self._body["messages"]), block["thinking"])
            data = self._delta("signature_delta", signature=block["signature"])
        return data + _event("content_block_stop", index=len(self._content) - 1)


def _read_message(message: Any, files: ReceivedFiles) -> Iterator[PromptMessage]:
    content = blocks(message["content"])
    while content and content[0]["type"] == "tool_result":
        result = content.pop(0)
        text = _join(result.get("content"), "text")
        read = PromptMessage(
            Role.TOOL, text, (), result["tool_use_id"], bool(result.get("is_error"))
        )
        yield files.add(read, result.get("content"))
    if content:
        calls = tuple(
            ToolCall(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            for block in content
            if block["type"] == "tool_use"
        )
        text, reasoning = _join(content, "text"), _join(content, "thinking")
        read = PromptMessage(Role(message["role"]), text, calls, reasoning=reasoning)
        yield files.add(read, content)


def _join(content: Any, kind: str) -> str:
    return "".join(block[kind] for block in blocks(content) if block["type"] == kind)


def _stop_and_usage(completion: Completion) -> tuple[dict[str, Any], dict[str, int]]:
    reason, usage = "tool_use" if completion.message.tool_calls else "end_turn", completion.usage
    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    return {"stop_reason": reason, "stop_sequence": None}, counts


def _event(kind: str, **fields: Any) -> bytes:
    return event(to_json({"type": kind, **fields}), kind)
