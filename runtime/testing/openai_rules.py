"""The rules by which servers refuse a Chat Completions request, beyond those that all share."""

import re
from collections.abc import Iterator
from typing import Any

_MISTRAL_ID = re.compile("[a-zA-Z0-9]{9}")


def request_faults(body: Any, host: str = "") -> Iterator[str]:
    """Yield one sentence for each rule that the request breaks at `host`.

    The scripted server gives no host, and plays DeepSeek for a model with that name.
    """
    replies = [message for message in body["messages"] if message["role"] == "assistant"]
    ids = [call["id"] for reply in replies for call in reply.get("tool_calls") or ()]
    if len(set(ids)) < len(ids):
        yield "Two calls have the same id."
    is_deepseek = "deepseek" in (host or str(body.get("model")))
    if is_deepseek and body.get("tools") and not all("reasoning_content" in r for r in replies):
        yield "With tools, every assistant message needs reasoning_content."
    if host.endswith("generativelanguage.googleapis.com"):
        firsts = [reply["tool_calls"][0] for reply in replies if reply.get("tool_calls")]
        if not all(_signature(call) for call in firsts):
            yield "The first call of a reply has no thought signature."
    if host.endswith("mistral.ai"):
        if "seed" in body or any("reasoning_content" in reply for reply in replies):
            yield "seed and reasoning_content are not permitted."
        if not all(map(_MISTRAL_ID.fullmatch, ids)):
            yield "A call's id must be nine letters or digits."


def _signature(call: Any) -> Any:
    return call.get("extra_content", {}).get("google", {}).get("thought_signature")
