"""The rules by which Anthropic refuses a request, beyond those of every strict provider."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

_IDENTIFIER = re.compile("[a-zA-Z0-9_-]+")


def blocks(content: Any) -> list[Any]:
    """Return `content` as a list of blocks. The API also allows a plain string."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def sign(body: Any, position: int, thinking: str) -> str:
    """Return the signature of a thinking block in message `position`.

    It changes if the model, the tools, the system prompt or any earlier message does.
    """
    parts = [body.get("tools"), body.get("system")]
    parts += [message["content"] for message in body["messages"][:position]]
    bare = [[{**block, "cache_control": None} for block in blocks(part)] for part in parts]
    signed = json.dumps([body.get("model"), bare, thinking], sort_keys=True)
    return hashlib.sha256(signed.encode()).hexdigest()


def request_faults(body: Any, *, own_signatures: bool = True) -> Iterator[str]:
    """Yield one sentence for each rule that the request breaks.

    Only the signatures that `sign` made can be checked, and `own_signatures` says that all are.
    """
    messages = body["messages"]
    roles = [message["role"] for message in messages]
    contents = [blocks(message["content"]) for message in messages]
    all_blocks = [
        *blocks(body.get("system")),
        *(block for content in contents for block in content),
    ]
    calls = [block for block in all_blocks if block["type"] == "tool_use"]
    tools = blocks(body.get("tools"))
    if not isinstance(body.get("max_tokens"), int):
        yield "max_tokens is required."
    if roles[:1] != ["user"] or roles[-1:] != ["user"] or set(roles) - {"user", "assistant"}:
        yield "Messages must be the user's or the assistant's, and begin and end with the user."
    if not all(contents) or any(b["type"] == "text" and not b["text"].strip() for b in all_blocks):
        yield "A text block or a message is blank."
    if not all(_IDENTIFIER.fullmatch(call[name]) for call in calls for name in ("id", "name")):
        yield "A call's id or name has a character other than a letter, a digit, _ or -."
    if len({call["id"] for call in calls}) < len(calls):
        yield "Two calls have the same id."
    if (calls or "tool_choice" in body) and not tools:
        yield "Calls and tool_choice need tools in the request."
    if sum("cache_control" in block for block in [body, *tools, *all_blocks]) > 4:
        yield "More than four blocks have cache_control."
    yield from _thinking_faults(body, contents, own_signatures)


def _thinking_faults(body: Any, contents: list[list[Any]], own_signatures: bool) -> Iterator[str]:
    loop_start = None
    for position, content in enumerate(contents):
        kinds = [block["type"] for block in content]
        if "tool_use" in kinds:
            loop_start = loop_start or kinds[0]
        elif "tool_result" not in kinds:
            loop_start = None
        for block in content:
            is_thought = own_signatures and block["type"] == "thinking"
            if is_thought and block.get("signature") != sign(body, position, block["thinking"]):
                yield f"Message {position} has a thinking block with an invalid signature."
    is_thinking = (body.get("thinking") or {}).get("type") == "enabled"
    if is_thinking and loop_start in ("text", "tool_use"):
        yield "With thinking enabled, a tool loop must start with a thinking block."
