"""The rules by which a Responses server refuses a request, beyond those of every strict provider.

They are those of OpenAI with nothing stored, and of llama.cpp.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

_NAME = re.compile("[a-zA-Z0-9_-]{1,64}")
_MAX_CALL_ID = 64


def seal(body: Any, reasoning_id: str) -> str:
    """Return the sealed content of a reasoning item, which only the same model can open."""
    return hashlib.sha256(json.dumps([body.get("model"), reasoning_id]).encode()).hexdigest()


def has_foreign_seal(body: Any, items: list[Any]) -> bool:
    return any(
        item["encrypted_content"] != seal(body, item["id"])
        for item in items
        if item.get("type") == "reasoning" and item.get("encrypted_content")
    )


def request_faults(body: Any, items: list[Any]) -> Iterator[str]:
    """Yield one sentence for each rule that the request breaks.

    The ids of the items of one reply are alike but for a prefix and their position, at the end.
    """
    if body.get("previous_response_id") or body.get("conversation"):
        yield "This server stores nothing, so a request must have the whole input."
    for name in ("messages", "max_tokens", "stop", "seed", "reasoning_effort", "response_format"):
        if name in body:
            yield f"Unknown parameter: {name}."
    if "tool_choice" in body and not body.get("tools"):
        yield "tool_choice needs tools in the request."
    calls = [item for item in items if item.get("type") == "function_call"]
    if len({call["call_id"] for call in calls}) < len(calls):
        yield "Two calls have the same id."
    if not all(0 < len(call["call_id"]) <= _MAX_CALL_ID for call in calls):
        yield f"A call_id is empty, or longer than {_MAX_CALL_ID} characters."
    tools = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    if not all(_NAME.fullmatch(each["name"]) for each in (*calls, *tools)):
        yield "A tool's name must be up to 64 letters, digits, _ or -."
    places = [_place(item) for item in items]
    for index, (item, place) in enumerate(zip(items, places, strict=True)):
        if item.get("role") == "assistant" and "type" not in item:
            yield f"Item {index} is an assistant's message with no type."
        if "phase" in item and item.get("role") != "assistant":
            yield f"Item {index} has a phase, but is no assistant's message."
        if item.get("type") == "reasoning":
            if not item.get("encrypted_content"):
                yield f"Item {index} is reasoning with no sealed content, and nothing is stored."
            if place and places[index + 1 : index + 2] != [(place[0], place[1] + 1)]:
                yield f"Item {index} is reasoning without the item that followed it."
        elif place and place[1] and places[max(index - 1, 0)] != (place[0], place[1] - 1):
            yield f"Item {index} has its id, but not the item that came before it."


def _place(item: Any) -> tuple[str, int] | None:
    found = re.fullmatch(r"[a-z]+_(\w+)_(\d{1,9})", item.get("id") or "")
    return (found[1], int(found[2])) if found else None
