"""The stored history as UI messages. A reply is what the client would make of its stream."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from runtime import Message, Role, Session, TurnStatus
from runtime.server.frontends.ai_sdk.encoder import Chunk, Encoder
from runtime.server.frontends.following import so_far
from runtime.server.frontends.intents import reply_id, shown_id
from runtime.server.frontends.replies import turns_of

Part = dict[str, Any]


class UiMessage(BaseModel):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[Part]
    metadata: dict[str, Any]


async def ui_messages(
    session: Session, stored: Sequence[Message], reveal: Container[str], files_url: str
) -> list[UiMessage]:
    messages: list[UiMessage] = []
    for turn, asked in turns_of(stored, reveal):
        messages += (_said(each, files_url) for each in asked)
        reply = await _reply(session, turn, reveal)
        if reply.parts or reply.metadata["status"] not in (TurnStatus.COMPLETED, TurnStatus.MERGED):
            messages.append(reply)
    return messages


def _said(message: Message, files_url: str) -> UiMessage:
    parts: list[Part] = [
        {"type": "file", "mediaType": file.media_type, "url": f"{files_url}/{file.id}"}
        | ({"filename": file.name} if file.name else {})
        for file in message.attachments
    ]
    if message.text:
        parts.append({"type": "text", "text": message.text})
    role: Literal["user", "system"] = "user" if message.role is Role.USER else "system"
    return UiMessage(id=shown_id(message), role=role, parts=parts, metadata={"turn": message.turn})


async def _reply(session: Session, turn: Sequence[Message], reveal: Container[str]) -> UiMessage:
    first, last = turn[0], turn[-1]
    id, roles = reply_id(shown_id(first), first.turn), [each.role for each in turn]
    is_plain = roles == [Role.USER, Role.ASSISTANT] and not last.tool_calls
    if is_plain and first.status is TurnStatus.COMPLETED:
        # Most turns are like this, and need no read of their own.
        texts = {"reasoning": last.reasoning if "reasoning" in reveal else "", "text": last.text}
        parts = [
            {"type": kind, "text": text, "state": "done"} for kind, text in texts.items() if text
        ]
        metadata = {"turn": first.turn, "status": first.status}
        return UiMessage(
            id=id, role="assistant", parts=[{"type": "step-start"}, *parts], metadata=metadata
        )
    # Only its events show a turn's attempts, waits and decisions.
    encoder = Encoder(reveal)
    events = await so_far((await session.turn(first.turn)).events())
    return _fold(id, [encoder.start(id, first.turn), *encoder.encode(events)])


def _fold(id: str, chunks: Iterable[Chunk]) -> UiMessage:
    """Build a message as the client does, from the chunks of one compact batch."""
    parts: list[Part] = []
    tools: dict[str, Part] = {}
    metadata: dict[str, Any] = {}
    for chunk in chunks:
        metadata |= chunk.get("messageMetadata", {})
        match chunk["type"].split("-", 1):
            case ["start", "step"]:
                parts.append({"type": "step-start"})
            case ["text" | "reasoning" as kind, "start"]:
                parts.append({"type": kind, "text": "", "state": "streaming"})
            case ["text" | "reasoning", "delta"]:
                parts[-1]["text"] += chunk["delta"]
            case ["text" | "reasoning", "end"]:
                parts[-1]["state"] = "done"
            case ["tool", state]:
                if (call_id := chunk["toolCallId"]) not in tools:
                    tools[call_id] = {"type": f"tool-{chunk['toolName']}", "toolCallId": call_id}
                    parts.append(tools[call_id])
                _update_tool(tools[call_id], state, chunk)
    return UiMessage(id=id, role="assistant", parts=parts, metadata=metadata)


def _update_tool(part: Part, state: str, chunk: Chunk) -> None:
    fields = ("input", "output", "errorText", "providerExecuted")
    part |= {name: chunk[name] for name in fields if name in chunk}
    part["state"] = state
    if state == "approval-request":
        part |= {"state": "approval-requested", "approval": {"id": chunk["approvalId"]}}
    elif state == "output-denied":
        part["approval"]["approved"] = False
