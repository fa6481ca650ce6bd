"""Stored turns as the messages that callers see."""

import json
from collections.abc import Iterable

from runtime.values.messages import Message
from runtime.values.records import StoredTurn, message_id, to_datetime


def to_messages(session_id: int, turns: Iterable[StoredTurn]) -> list[Message]:
    messages = []
    for turn in turns:
        record = turn.record
        for row in turn.messages:
            metadata = json.loads(row.metadata) if row.metadata else {}
            if record.metadata and row.seq == 0:
                metadata |= json.loads(record.metadata)
            content = row.content
            messages.append(
                Message(
                    id=message_id(session_id, row.turn, row.seq),
                    role=content.role,
                    text=content.text,
                    turn=row.turn,
                    status=record.status,
                    created_at=to_datetime(row.created_at),
                    metadata=metadata,
                    error=record.failure.message if record.failure else None,
                    tool_calls=content.tool_calls,
                    tool_call_id=content.tool_call_id,
                    is_error=content.is_error,
                    reasoning=content.reasoning,
                )
            )
    return messages
