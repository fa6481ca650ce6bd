"""The server's side of OpenAI's Chat Completions. This module does no I/O."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from runtime.testing.faults import HttpError
from runtime.testing.files import ReceivedFiles, text_of
from runtime.testing.openai_rules import request_faults
from runtime.testing.script import ReplyPart, Thought
from runtime.testing.strict import prompt_faults
from runtime.testing.wire import STREAM_END, event, response, to_json
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Completion, Prompt, ToolSpec

_IDENTITY = {"id": "chatcmpl-scripted", "created": 0, "model": "scripted"}


class OpenAIFormat:
    """The `ProviderFormat` of /v1/chat/completions."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self._calls = 0

    def has_api_key(self, headers: Mapping[str, str], key: str) -> bool:
        return headers.get("authorization") == f"Bearer {key}"

    def read_prompt(self, strict: bool) -> Prompt:
        tools = [tool["function"] for tool in self._body.get("tools") or ()]
        files = ReceivedFiles()
        prompt = Prompt(
            tuple(files.add(_read_message(m), m.get("content")) for m in self._body["messages"]),
            tuple(
                ToolSpec(tool["name"], tool.get("description", ""), tool.get("parameters", {}))
                for tool in tools
            ),
            attachments=files.blobs,
        )
        if strict and (faults := [*prompt_faults(prompt), *request_faults(self._body)]):
            raise ValueError(" ".join(faults))
        return prompt

    def encode_part(self, part: ReplyPart) -> bytes:
        index = self._calls
        self._calls += isinstance(part, ToolCall)
        return _delta(part, index)

    def encode_stream_end(self, completion: Completion) -> bytes:
        choice = {"index": 0, "delta": {}, "finish_reason": completion.finish_reason}
        usage = _stream_event(choices=[], usage=_usage(completion))
        return _stream_event(choices=[choice]) + usage + event(b"[DONE]") + STREAM_END

    def encode_json_response(self, completion: Completion) -> bytes:
        said = completion.message
        message: dict[str, Any] = {"role": "assistant", "content": said.text or None}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.tool_calls:
            message["tool_calls"] = [_call(call) for call in said.tool_calls]
        choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
        fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(completion)}
        return response(200, to_json(_IDENTITY | fields), {})

    def translate_error(self, error: HttpError) -> HttpError:
        return error

    def encode_error_event(self, body: bytes) -> bytes:
        return event(body)


def _read_message(message: Any) -> PromptMessage:
    return PromptMessage(
        Role(message["role"]),
        text_of(message.get("content") or ""),
        tuple(
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls") or ()
        ),
        message.get("tool_call_id"),
        reasoning=message.get("reasoning_content") or "",
    )


@lru_cache(maxsize=256)  # A load run repeats a few pieces, so each is encoded only once.
def _delta(part: ReplyPart, call_index: int) -> bytes:
    fields: dict[str, Any]
    if isinstance(part, ToolCall):
        fields = {"tool_calls": [{"index": call_index, **_call(part)}]}
    else:
        fields = (
            {"reasoning_content": part.text} if isinstance(part, Thought) else {"content": part}
        )
    return _stream_event(choices=[{"index": 0, "delta": fields, "finish_reason": None}])


def _stream_event(**fields: Any) -> bytes:
    return event(to_json({**_IDENTITY, "object": "chat.completion.chunk", **fields}))


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _usage(completion: Completion) -> dict[str, int]:
    asked, said = completion.usage.input_tokens, completion.usage.output_tokens
    return {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}
