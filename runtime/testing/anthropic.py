"""The server's side of Anthropic's Messages. No I/O."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runtime.testing.anthropic_rules import blocks, request_faults, sign
from runtime.testing.faults import HttpError
from runtime.testing.script import Output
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


class MessagesDialect:
    def __init__(self, body: Any) -> None:
        self._body = body
        self._content: list[dict[str, Any]] = []

    def has_key(self, headers: Mapping[str, str], key: str) -> bool:
        return headers.get("x-api-key") == key or headers.get("authorization") == f"Bearer {key}"

    def read(self, strict: bool) -> Prompt:
        body = self._body
        system = _join(body.get("system"), "text")
        messages = [PromptMessage(Role.SYSTEM, system)] if system else []
        messages += [each for message in body["messages"] for each in _read_message(message)]
        tools = (
            ToolSpec(tool["name"], tool.get("description", ""), tool.get("input_schema", {}))
            for tool in body.get("tools") or ()
        )
        may_call = (body.get("tool_choice") or {}).get("type") != "none"
        prompt = Prompt(tuple(messages), tuple(tools) if may_call else ())
        if strict and (faults := [*request_faults(body), *prompt_faults(prompt)]):
            raise ValueError(" ".join(faults))
        return prompt

    def piece(self, part: Output) -> bytes:
        if isinstance(part, ToolCall):
            data = self._start({"type": "tool_use", "id": part.id, "name": part.name, "input": {}})
            if is_json_object(part.arguments):
                self._content[-1]["input"] = json.loads(part.arguments)
            return data + self._delta("input_json_delta", partial_json=part.arguments)
        kind, text = ("text", part) if isinstance(part, str) else ("thinking", part.text)
        is_open = self._content and self._content[-1]["type"] == kind
        data = b"" if is_open else self._start({"type": kind, kind: ""})
        self._content[-1][kind] += text
        return data + self._delta(f"{kind}_delta", **{kind: text})

    def finish(self, completion: Completion) -> bytes:
        stop, usage = _ending(completion)
        ending = _event("message_delta", delta=stop, usage=usage) + _event("message_stop")
        return self._make_way() + ending + STREAM_END

    def whole(self, completion: Completion) -> bytes:
        self._make_way()
        stop, usage = _ending(completion)
        message = {**_IDENTITY, "content": self._content, **stop, "usage": usage}
        return response(200, to_json(message), {})

    def refusal(self, error: HttpError) -> HttpError:
        assert isinstance(error.body, Mapping)
        # The code stays, for the kinds that Anthropic tells apart only by their wording.
        fields = {**error.body["error"], "type": _ERROR_TYPES.get(error.status, "api_error")}
        return replace(error, body={"type": "error", "error": fields})

    def error_event(self, body: bytes) -> bytes:
        return event(body, "error")

    def _start(self, block: dict[str, Any]) -> bytes:
        data = self._make_way()
        data += _event("content_block_start", index=len(self._content), content_block=block)
        self._content.append(block)
        return data

    def _delta(self, kind: str, **fields: str) -> bytes:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=len(self._content) - 1, delta=delta)

    def _make_way(self) -> bytes:
        """End the open block. Before the first, begin the message."""
        if not self._content:
            usage = {"input_tokens": 0, "output_tokens": 0}
            return _event("message_start", message={**_IDENTITY, "content": [], "usage": usage})
        block, data = self._content[-1], b""
        if block["type"] == "thinking":
            block["signature"] = sign(self._body, len(self._body["messages"]), block["thinking"])
            data = self._delta("signature_delta", signature=block["signature"])
        return data + _event("content_block_stop", index=len(self._content) - 1)


def _read_message(message: Any) -> Iterator[PromptMessage]:
    content = blocks(message["content"])
    while content and content[0]["type"] == "tool_result":
        result = content.pop(0)
        text = _join(result.get("content"), "text")
        yield PromptMessage(
            Role.TOOL, text, (), result["tool_use_id"], bool(result.get("is_error"))
        )
    if content:
        calls = tuple(
            ToolCall(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            for block in content
            if block["type"] == "tool_use"
        )
        text, reasoning = _join(content, "text"), _join(content, "thinking")
        yield PromptMessage(Role(message["role"]), text, calls, reasoning=reasoning)


def _join(content: Any, kind: str) -> str:
    return "".join(block[kind] for block in blocks(content) if block["type"] == kind)


def _ending(completion: Completion) -> tuple[dict[str, Any], dict[str, int]]:
    reason, usage = "tool_use" if completion.message.tool_calls else "end_turn", completion.usage
    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    return {"stop_reason": reason, "stop_sequence": None}, counts


def _event(kind: str, **fields: Any) -> bytes:
    return event(to_json({"type": kind, **fields}), kind)
