"""The server's side of the chat completions format, as bytes. No I/O."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from runtime.testing.faults import HttpError
from runtime.testing.script import Output, Thought
from runtime.values.errors import ErrorKind, ModelError
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Completion, Prompt, ToolSpec

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
STREAM_END = b"0\r\n\r\n"

_IDENTITY = {"id": "chatcmpl-scripted", "created": 0, "model": "scripted"}
_ERRORS = {
    ErrorKind.RATE_LIMIT: (429, "rate_limit_exceeded"),
    ErrorKind.QUOTA: (429, "insufficient_quota"),
    ErrorKind.AUTH: (401, "invalid_api_key"),
    ErrorKind.CONTEXT_LENGTH: (400, "context_length_exceeded"),
    ErrorKind.CONTENT_FILTER: (400, "content_filter"),
    ErrorKind.BAD_REQUEST: (400, "invalid_request_error"),
    ErrorKind.UNAVAILABLE: (503, "server_error"),
    ErrorKind.TIMEOUT: (408, "timeout"),
    ErrorKind.INCOMPLETE: (502, "server_error"),
}


def read_prompt(body: Any) -> Prompt:
    """Raises ValueError if `body` is no chat request."""
    try:
        tools = [tool["function"] for tool in body.get("tools") or ()]
        return Prompt(
            tuple(map(_read_message, body["messages"])),
            tuple(
                ToolSpec(tool["name"], tool.get("description", ""), tool.get("parameters", {}))
                for tool in tools
            ),
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"The body is not a chat request: {error!r}.") from None


def _read_message(message: Any) -> PromptMessage:
    content = message.get("content") or ""
    return PromptMessage(
        Role(message["role"]),
        content if isinstance(content, str) else "".join(part["text"] for part in content),
        tuple(
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls") or ()
        ),
        message.get("tool_call_id"),
        reasoning=message.get("reasoning_content") or "",
    )


def refusal(status: int, message: str, code: str = "invalid_request_error") -> HttpError:
    return HttpError(status, {"error": {"message": message, "type": code, "code": code}})


def as_http_error(error: Exception) -> HttpError:
    if not isinstance(error, ModelError):
        return refusal(500, f"The script raised {error!r}.", "server_error")
    status, code = _ERRORS[error.kind]
    headers = {} if error.retry_after is None else {"retry-after": f"{error.retry_after:g}"}
    return HttpError(error.status or status, refusal(status, str(error), code).body, headers)


def error_body(error: HttpError) -> bytes:
    if error.body is None:
        return _json({"error": {"message": f"Scripted HTTP {error.status}."}})
    if isinstance(error.body, str):
        return error.body.encode()
    return error.body if isinstance(error.body, bytes) else _json(dict(error.body))


def response(status: int, body: bytes, headers: Mapping[str, str]) -> bytes:
    fields = {
        "content-type": "application/json",
        **{name.lower(): value for name, value in headers.items()},
        "content-length": len(body),
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode() + body


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(data: bytes) -> bytes:
    return chunk(b"".join(b"data: %b\n" % line for line in data.splitlines()) + b"\n")


@lru_cache(maxsize=256)  # A load run repeats a few pieces, and so encodes each once.
def delta(part: Output, call_index: int) -> bytes:
    fields: dict[str, Any]
    if isinstance(part, ToolCall):
        fields = {"tool_calls": [{"index": call_index, **_call(part)}]}
    else:
        fields = (
            {"reasoning_content": part.text} if isinstance(part, Thought) else {"content": part}
        )
    return _stream_event(choices=[{"index": 0, "delta": fields, "finish_reason": None}])


def finish(completion: Completion) -> bytes:
    choice = {"index": 0, "delta": {}, "finish_reason": completion.finish_reason}
    usage = _stream_event(choices=[], usage=_usage(completion))
    return _stream_event(choices=[choice]) + usage + event(b"[DONE]") + STREAM_END


def whole(completion: Completion) -> bytes:
    said = completion.message
    message: dict[str, Any] = {"role": "assistant", "content": said.text or None}
    if said.reasoning:
        message["reasoning_content"] = said.reasoning
    if said.tool_calls:
        message["tool_calls"] = [_call(call) for call in said.tool_calls]
    choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
    fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(completion)}
    return response(200, _json(_IDENTITY | fields), {})


def _stream_event(**fields: Any) -> bytes:
    return event(_json({**_IDENTITY, "object": "chat.completion.chunk", **fields}))


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _usage(completion: Completion) -> dict[str, int]:
    asked, said = completion.usage.input_tokens, completion.usage.output_tokens
    return {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
