"""The server's side of OpenAI's Responses. This module does no I/O."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runtime.testing.faults import HttpError
from runtime.testing.files import ReceivedFiles, text_of
from runtime.testing.responses_rules import has_foreign_seal, request_faults, seal
from runtime.testing.script import ReplyPart
from runtime.testing.strict import prompt_faults
from runtime.testing.wire import STREAM_END, RefusedError, event, response, to_json
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Completion, Prompt, ToolSpec

_IDENTITY = {
    "id": "resp_scripted",
    "object": "response",
    "created_at": 0,
    "model": "scripted",
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}


class ResponsesFormat:
    """The `ProviderFormat` of /v1/responses."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self._output: list[dict[str, Any]] = []
        self._pieces: list[str] = []  # Of the open item.
        self._events = 0

    def has_api_key(self, headers: Mapping[str, str], key: str) -> bool:
        return headers.get("authorization") == f"Bearer {key}"

    def read_prompt(self, strict: bool) -> Prompt:
        body = self._body
        items = body["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else list(items)
        system = body.get("instructions")
        messages = [PromptMessage(Role.SYSTEM, system)] if system else []
        files = ReceivedFiles()
        for item in items:
            message = files.add(_read_item(item), item.get("content") or item.get("output"))
            if messages and messages[-1].role == message.role == Role.ASSISTANT:
                message = _join(messages.pop(), message)
            messages.append(message)
        tools = (
            ToolSpec(tool["name"], tool.get("description") or "", tool.get("parameters") or {})
            for tool in body.get("tools") or ()
            if tool["type"] == "function"
        )
        prompt = Prompt(tuple(messages), tuple(tools), attachments=files.blobs)
        if strict and has_foreign_seal(body, items):
            raise RefusedError("Reasoning could not be decrypted.", "invalid_encrypted_content")
        if strict and (faults := [*request_faults(body, items), *prompt_faults(prompt)]):
            raise ValueError(" ".join(faults))
        return prompt

    def encode_part(self, part: ReplyPart) -> bytes:
        if isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": ""}
            data = self._open_item("fc", "function_call", call)
            return data + self._delta("function_call_arguments", part.arguments)
        open_type = self._output[-1]["type"] if self._output else None
        data = b""
        if isinstance(part, str):
            if open_type != "message":
                data = self._open_item("msg", "message", {"role": "assistant", "content": []})
                data += self._item_event("content_part.added", content_index=0, part=_text(""))
            return data + self._delta("output_text", part, content_index=0, logprobs=[])
        if open_type != "reasoning":
            data = self._open_item("rs", "reasoning", {"summary": []})
            data += self._item_event(
                "reasoning_summary_part.added", summary_index=0, part=_summary("")
            )
        return data + self._delta("reasoning_summary_text", part.text, summary_index=0)

    def encode_stream_end(self, completion: Completion) -> bytes:
        data = self._close_item(is_last=True)
        return data + self._event("completed", response=self._response(completion)) + STREAM_END

    def encode_json_response(self, completion: Completion) -> bytes:
        self._close_item(is_last=True)
        return response(200, to_json(self._response(completion)), {})

    def translate_error(self, error: HttpError) -> HttpError:
        return error

    def encode_error_event(self, body: bytes) -> bytes:
        return event(body, "error")

    def _open_item(self, prefix: str, kind: str, fields: dict[str, Any]) -> bytes:
        data = self._close_item(is_last=False)
        # No two replies of a conversation have the same input.
        reply = hashlib.sha256(to_json(self._body["input"])).hexdigest()[:12]
        item = {"id": f"{prefix}_{reply}_{len(self._output)}", "type": kind, **fields}
        self._output.append(item)
        added = {**item, "status": "in_progress"}
        return data + self._event("output_item.added", output_index=self._index, item=added)

    def _close_item(self, *, is_last: bool) -> bytes:
        """Return the event that ends the open item, or begins the response if there is none."""
        if not self._output:
            begun = {**_IDENTITY, "status": "in_progress", "output": []}
            return self._event("created", response=begun)
        item, text = self._output[-1], "".join(self._pieces)
        self._pieces = []
        item["status"] = "completed"
        if item["type"] == "message":
            item |= {"content": [_text(text)], "phase": "final_answer" if is_last else "commentary"}
        elif item["type"] == "reasoning":
            item |= {"summary": [_summary(text)], "encrypted_content": seal(self._body, item["id"])}
        else:
            item["arguments"] = text
        return self._event("output_item.done", output_index=self._index, item=item)

    @property
    def _index(self) -> int:
        return len(self._output) - 1

    def _delta(self, kind: str, piece: str, **fields: Any) -> bytes:
        self._pieces.append(piece)
        return self._item_event(f"{kind}.delta", delta=piece, **fields)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=self._index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name, number = f"response.{kind}", self._events
        self._events += 1
        return event(to_json({"type": name, "sequence_number": number, **fields}), name)

    def _response(self, completion: Completion) -> dict[str, Any]:
        asked, said = completion.usage.input_tokens, completion.usage.output_tokens
        usage = {
            "input_tokens": asked,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": said,
            "output_tokens_details": {
                "reasoning_tokens": len(completion.message.reasoning.split())
            },
            "total_tokens": asked + said,
        }
        return {**_IDENTITY, "status": "completed", "output": self._output, "usage": usage}


def _read_item(item: Any) -> PromptMessage:
    kind = item.get("type", "message")
    if kind == "function_call":
        call = ToolCall(item["call_id"], item["name"], item["arguments"])
        return PromptMessage(Role.ASSISTANT, "", (call,))
    if kind == "function_call_output":
        return PromptMessage(Role.TOOL, text_of(item["output"]), (), item["call_id"])
    if kind == "reasoning":
        return PromptMessage(Role.ASSISTANT, "", reasoning=text_of(item["summary"]))
    role = Role.SYSTEM if item["role"] == "developer" else Role(item["role"])
    return PromptMessage(role, text_of(item["content"]))


def _join(earlier: PromptMessage, later: PromptMessage) -> PromptMessage:
    """Join two items of one reply."""
    return replace(
        earlier,
        text="\n\n".join(filter(None, (earlier.text, later.text))),
        reasoning="\n\n".join(filter(None, (earlier.reasoning, later.reasoning))),
        tool_calls=earlier.tool_calls + later.tool_calls,
    )


def _text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


def _summary(text: str) -> dict[str, Any]:
    return {"type": "summary_text", "text": text}
