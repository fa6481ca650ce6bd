"""Readers of one message, as an API or an agent framework saves it. None needs its package."""

import json
from typing import Any

from runtime.errors import InvalidInputError
from runtime.transfer.left_out import Why
from runtime.transfer.transcript import Transcript

NAME_FIELDS = ("conversation", "conversation_id", "session_id", "thread_id", "chat_id")
_NAMES = " ".join(NAME_FIELDS)


def read_openai(message: dict[str, Any], to: Transcript) -> None:
    if not ("content" in message or message.get("tool_calls") or message.get("function_call")):
        raise InvalidInputError("It has no content.")
    taken = ["tool_calls", "function_call", "tool_call_id", "metadata", "created_at"]
    if str(message["role"]).lower() in ("function", "user", "assistant"):
        taken.append("name")
    fields = {name: message[name] for name in taken if message.get(name) is not None}
    content = message.get("content")
    if message["role"] == "assistant":
        taken.append("reasoning_content")
        to.think(message.get("reasoning_content") or "")
        if not content and (refusal := message.get("refusal")):
            content = refusal
            taken.append("refusal")
    to.say(message["role"], content, **fields)
    to.pass_over(message, f"role content type {' '.join(taken)} {_NAMES}")


def is_agents_item(item: dict[str, Any]) -> bool:
    """Whether it is an item of the Responses API other than a message, which has a role."""
    kind = str(item.get("type"))
    return kind in ("reasoning", "compaction", "item_reference") or (
        kind.endswith(("_call", "_output")) or kind.startswith("mcp_")
    )


def read_agents_item(item: dict[str, Any], to: Transcript) -> None:
    match item["type"]:
        case "function_call":
            to.call(item["call_id"], item["name"], item["arguments"])
        case "custom_tool_call":
            to.call(item["call_id"], item["name"], {"input": item["input"]})
        case "function_call_output" | "custom_tool_call_output":
            to.answer(item["call_id"], None, item["output"])
        case "mcp_call":
            to.call(item["id"], item["name"], item["arguments"])
            error = item.get("error")
            to.answer(item["id"], None, error or item.get("output"), bool(error))
        case "reasoning":
            for part in (*(item.get("summary") or ()), *(item.get("content") or ())):
                to.think(part["text"])
        case kind:
            to.left_out.add(Why.KIND, kind)
            return
    taken = "type call_id name arguments input output error summary content"
    to.pass_over(item, f"{taken} {_NAMES}")


_LANGCHAIN_KINDS = ("human", "ai", "system", "tool", "function", "chat", "remove")
# Blocks in which a provider's own form of the message's `tool_calls` is repeated.
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "invalid_tool_call")


def langchain_kind(message: dict[str, Any]) -> str | None:
    """Its kind, whether `messages_to_dict`, `model_dump` or `dumpd` wrote it."""
    match message:
        case {"lc": _, "id": [*_, str(name)]} | {"type": str(name)}:
            kind = name.removesuffix("Chunk").removesuffix("Message").lower()
            return kind if kind in _LANGCHAIN_KINDS else None
    return None


def read_langchain(message: dict[str, Any], to: Transcript) -> None:
    kind, data = langchain_kind(message), message.get("data") or message.get("kwargs") or message
    if kind == "remove":
        to.left_out.add(Why.KIND, "RemoveMessage")
        return
    content, extra = data["content"], data.get("additional_kwargs") or {}
    taken = f"type content role additional_kwargs {_NAMES}"
    if kind in ("tool", "function"):
        to.answer(
            data.get("tool_call_id"), data.get("name"), content, data.get("status") == "error"
        )
        taken += " tool_call_id name status"
    elif kind == "ai":
        calls = _langchain_calls(data, extra)
        if calls and isinstance(content, list):
            content = [
                b for b in content if isinstance(b, str) or b.get("type") not in _CALL_BLOCKS
            ]
        to.think(extra.get("reasoning_content") or "")
        to.say("assistant", content)
        for call in calls:
            to.call(*call)
        taken += " tool_calls invalid_tool_calls"
    else:
        to.say(data["role"] if kind == "chat" else "user" if kind == "human" else kind, content)
    to.pass_over(data, taken)
    to.pass_over(extra, "tool_calls function_call reasoning_content")


def _langchain_calls(data: dict[str, Any], extra: dict[str, Any]) -> list[tuple[Any, Any, Any]]:
    if calls := [*(data.get("tool_calls") or ()), *(data.get("invalid_tool_calls") or ())]:
        return [(call.get("id"), call["name"] or "unknown", call["args"]) for call in calls]
    # Older versions kept only OpenAI's own forms.
    calls = extra.get("tool_calls") or []
    if not calls and extra.get("function_call"):
        calls = [{"function": extra["function_call"]}]
    return [(c.get("id"), c["function"]["name"], c["function"].get("arguments")) for c in calls]


def is_pydantic_ai(message: dict[str, Any]) -> bool:
    return message.get("kind") in ("request", "response") and "parts" in message


def read_pydantic_ai(message: dict[str, Any], to: Transcript) -> None:
    for part in message["parts"]:
        to.at = part.get("timestamp") or message.get("timestamp") or to.at
        content, call = part.get("content"), (part.get("tool_call_id"), part.get("tool_name"))
        match part["part_kind"]:
            case "system-prompt":
                to.say("system", content)
            case "user-prompt" if isinstance(content, list):
                to.say("user", [_pydantic_ai_block(each) for each in content])
            case "user-prompt":
                to.say("user", content)
            case "text":
                to.say("assistant", content)
            case "thinking":
                to.think(content)
            case "file":
                to.say("assistant", [_pydantic_ai_block(content)])
            case "tool-call" | "builtin-tool-call":
                to.call(*call, part.get("args"))
            case "tool-return" | "builtin-tool-return":
                failed = part.get("outcome", "success") != "success"
                to.answer(*call, _pydantic_ai_result(content), failed)
            case "retry-prompt" if part.get("tool_name"):
                to.answer(*call, content, is_error=True)
            case kind:
                to.left_out.add(Why.KIND, kind)
                continue
        to.pass_over(part, "part_kind content timestamp tool_call_id tool_name args outcome")
    to.pass_over(message, f"kind parts timestamp {_NAMES}")


def _pydantic_ai_block(item: Any) -> Any:
    match item:
        case {"kind": "binary", "data": data}:
            return {"type": "file", "base64": data}
        case {"kind": "image-url" | "document-url" | "audio-url" | "video-url", "url": url}:
            return {"type": "file", "url": url}
        case {"kind": "text-content" | "structured-content", "content": text}:
            return text
        case {"kind": kind}:
            return {"type": kind}
    return item


def _pydantic_ai_result(content: Any) -> Any:
    """A tool may return a file, alone or in a list beside data of any kind."""
    items = content if isinstance(content, list) else [content]
    is_file = [isinstance(each, dict) and each.get("kind") == "binary" for each in items]
    if not any(is_file):
        return content
    return [
        _pydantic_ai_block(each)
        if file or isinstance(each, str)
        else json.dumps(each, ensure_ascii=False)
        for each, file in zip(items, is_file, strict=True)
    ]


_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
}


def read_sharegpt(message: dict[str, Any], to: Transcript) -> None:
    speaker, value = str(message["from"]).lower(), message["value"]
    if speaker == "function_call":
        try:
            calls = json.loads(value) if isinstance(value, str) else value
        except json.JSONDecodeError:
            raise InvalidInputError("The value of a function_call must be JSON.") from None
        for call in calls if isinstance(calls, list) else [calls]:
            to.call(None, call["name"], call.get("arguments"))
    elif speaker in ("observation", "tool", "function", "function_response"):
        to.answer(None, None, value)
    else:
        to.say(_SHAREGPT_ROLES.get(speaker, speaker), value)
    to.pass_over(message, f"from value {_NAMES}")
