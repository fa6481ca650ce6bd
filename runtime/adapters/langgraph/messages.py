"""A session's turns as LangChain's messages.

A turn that completes keeps the messages that the graph added, which have what the transcript lacks,
such as sealed reasoning and artifacts. Its question comes from the transcript, and so does all of a
turn that kept nothing.
"""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from runtime import PromptMessage, PromptTurn, Role, TurnContext
from runtime.adapters.base import joined_turns
from runtime.adapters.langgraph.codec import Codec, kept_messages, load_message

_TURN = "langgraph_turn"


async def given_to(turn: TurnContext, serde: SerializerProtocol) -> list[BaseMessage]:
    """Return what the graph starts with. Each message has the same id in every attempt."""
    *past, current = joined_turns(turn)
    given: list[BaseMessage] = [SystemMessage(turn.system, id="system")] if turn.system else []
    for each in past:
        given += await _messages_of(turn, each, serde)
    given += await from_transcript(turn, current, stop=1)
    seen = set()
    for at, message in enumerate(given):
        if message.id is None or message.id in seen:  # `add_messages` would merge the two.
            message.id = f"given-{at}"
        seen.add(message.id)
    return given


async def _messages_of(
    turn: TurnContext, source: PromptTurn, serde: SerializerProtocol
) -> list[BaseMessage]:
    if not (kept := source.kept(_TURN)):
        return await from_transcript(turn, source)
    [question], stored = await from_transcript(turn, source, stop=1), kept_messages(source)
    if (text := kept[-1].get("question")) is not None:
        question.content = await _content_of(turn, source.messages[0], text)
    return [question, *(load_message(serde, stored, each) for each in kept[-1]["added"])]


def keep_new(turn: TurnContext, codec: Codec, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Keep and return the messages that the graph added after the question."""
    question, kept = codec.given[-1], dict[str, Any]()
    at = next((at for at, each in enumerate(messages) if each.id == question.id), -1)
    if at >= 0 and messages[at].text != question.text:
        # A node may have redacted it. What recall added is for this turn alone.
        kept["question"] = messages[at].text.replace(_recalled(turn), "", 1)
    new = [each for each in messages[at + 1 :] if each.id not in codec.given_by_id]
    codec.keep(_TURN, {**kept, "added": [codec.reference(each) for each in new]})
    return new


def _recalled(turn: TurnContext) -> str:
    """Return the lines before the question. Its author's name is on the question's own line."""
    text = turn.turns[-1].messages[0].text
    if not (turn.question and text.endswith(turn.question)):
        return ""
    lines, end, _ = text.removesuffix(turn.question).rpartition("\n")
    return lines + end


def messages_in(state: Any) -> list[BaseMessage]:
    """Return a state's messages. A reducer other than `add_messages` may leave them unconverted."""
    if isinstance(state, Mapping):
        state = state.get("messages")
    found = getattr(state, "messages", state)
    try:
        return convert_to_messages(found) if isinstance(found, list | tuple) else []
    except (ValueError, NotImplementedError):  # A subgraph can mean something else by the key.
        return []


async def from_transcript(
    turn: TurnContext, source: PromptTurn, start: int = 0, stop: int | None = None
) -> list[BaseMessage]:
    messages: list[BaseMessage] = []
    names: dict[str | None, str] = {}
    for at, each in enumerate(source.messages[start:stop], start):
        content = await _content_of(turn, each, each.text)
        if each.role is Role.USER:
            messages.append(HumanMessage(content))
        elif each.role is Role.TOOL:
            messages.append(to_tool_message(each, names.get(each.tool_call_id), content))
        else:
            names = {call.id: call.name for call in each.tool_calls}
            calls = [
                {"id": call.id, "name": call.name, "args": _arguments_of(call.arguments)}
                for call in each.tool_calls
            ]
            messages.append(AIMessage(content, tool_calls=calls))
        messages[-1].id = f"turn-{source.number}-{at}"
    return messages


def to_tool_message(result: PromptMessage, name: str | None, content: Any = None) -> ToolMessage:
    status = "error" if result.is_error else "success"
    content = result.text if content is None else content
    return ToolMessage(content, tool_call_id=result.tool_call_id, name=name, status=status)


def _arguments_of(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


async def _content_of(turn: TurnContext, message: PromptMessage, text: str) -> Any:
    if not message.attachments:
        return text
    blocks: list[dict[str, Any]] = [{"type": "text", "text": text}] if text else []
    for ref in message.attachments:
        if (data := await turn.attachment(ref)) is None:
            blocks.append({"type": "text", "text": ref.placeholder})
            continue
        block = {"base64": b64encode(data).decode(), "mime_type": ref.media_type}
        if (kind := ref.media_type.partition("/")[0]) in ("image", "audio"):
            blocks.append({"type": kind, **block})
        else:
            blocks.append({"type": "file", "filename": ref.name or "file", **block})
    return blocks
