"""Stored sessions and turns, as callers see them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from anyio.lowlevel import checkpoint

from runtime.values.messages import Message, SessionInfo
from runtime.values.records import (
    MessageRecord,
    SessionRecord,
    StoredTurn,
    TurnRecord,
    message_id,
    to_datetime,
)

_ROWS_PER_STEP = 500


def to_info(session: SessionRecord) -> SessionInfo:
    times = to_datetime(session.created_at), to_datetime(session.updated_at)
    return SessionInfo(session.key, session.title, session.last_turn, *times)


def metadata_of(turn: TurnRecord, row: MessageRecord) -> dict[str, Any]:
    metadata: dict[str, Any] = json.loads(row.metadata) if row.metadata else {}
    if turn.metadata and row.seq == 0:
        metadata |= json.loads(turn.metadata)
    return metadata


def to_messages(session: SessionRecord, turns: Iterable[StoredTurn]) -> list[Message]:
    messages = []
    for turn in turns:
        record = turn.record
        for row in turn.messages:
            content = row.content
            messages.append(
                Message(
                    id=message_id(session.id, row.turn, row.seq),
                    role=content.role,
                    text=content.text,
                    turn=row.turn,
                    status=record.status,
                    created_at=to_datetime(row.created_at),
                    metadata=metadata_of(record, row),
                    error=record.failure.message if record.failure else None,
                    tool_calls=content.tool_calls,
                    tool_call_id=content.tool_call_id,
                    is_error=content.is_error,
                    reasoning=content.reasoning,
                    attachments=content.attachments,
                    replaces=record.replaces,
                    replaced_by=session.replaced.by(row.turn),
                    author=content.author,
                    finish_reason=record.finish_reason,
                )
            )
    return messages


async def to_messages_in_steps(
    session: SessionRecord, turns: Sequence[StoredTurn]
) -> list[Message]:
    """Let other tasks run meanwhile, since a whole history can be of any length."""
    messages: list[Message] = []
    next_pause = _ROWS_PER_STEP
    for record, rows in turns:
        for start in range(0, len(rows), _ROWS_PER_STEP):
            if len(messages) >= next_pause:
                await checkpoint()
                next_pause = len(messages) + _ROWS_PER_STEP
            part = StoredTurn(record, rows[start : start + _ROWS_PER_STEP])
            messages += to_messages(session, [part])
    return messages
