"""The stored form of records: flat rows of plain values. docs/storage.md describes it."""

import json
from collections.abc import Sequence
from typing import Any

from runtime.errors import ErrorKind
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, PromptMessage, Role, ToolCall, TurnStatus, Usage
from runtime.values.records import Claim, Failure, MessageRecord, SessionRecord, TurnRecord

Row = Sequence[Any]

# A control character, which no part of a key can hold.
_SEPARATOR = "\x1f"
_STATUSES = {status.value: status for status in TurnStatus}
_ROLES = {role.value: role for role in Role}


def to_path(key: SessionKey) -> str:
    return _SEPARATOR.join((key.tenant, key.user, key.source, key.conversation))


def to_key(path: str) -> SessionKey:
    return SessionKey(*path.split(_SEPARATOR))


def path_range(parts: Sequence[str]) -> tuple[str, str]:
    """The paths from the first value up to the second are those that begin with `parts`."""
    prefix = _SEPARATOR.join(parts)
    return prefix + _SEPARATOR, prefix + chr(ord(_SEPARATOR) + 1)


def _flat(usage: Usage) -> tuple[int, int, int]:
    return usage.input_tokens, usage.output_tokens, usage.cached_tokens


def _usage(counts: Row) -> Usage:
    return Usage(*counts) if any(counts) else NO_USAGE


def encode_session(session: SessionRecord) -> Row:
    return (session.id, to_path(session.key), *session[2:-1], *_flat(session.usage))


def decode_session(row: Row, key: SessionKey | None = None) -> SessionRecord:
    return SessionRecord._make((row[0], key or to_key(row[1]), *row[2:-3], _usage(row[-3:])))


def encode_turn(turn: TurnRecord) -> Row:
    return (
        turn.number,
        turn.status.value,
        turn.attempt,
        turn.size,
        *(turn.claim or (None, None)),
        turn.cancel_requested,
        turn.request_id,
        turn.fingerprint,
        turn.refused,
        turn.finish_reason,
        json.dumps(turn.failure._asdict()) if turn.failure else None,
        *_flat(turn.usage),
        turn.metadata,
    )


def decode_turn(row: Row) -> TurnRecord:
    number, status, attempt, size, process, run, cancel, request_id, fingerprint = row[:9]
    refused, finish_reason, failure, *counts, metadata = row[9:]
    if failure is not None:
        fields = json.loads(failure)
        kind = fields["kind"] and ErrorKind(fields["kind"])
        failure = Failure(fields["message"], kind, fields["retryable"])
    return TurnRecord(
        number,
        _STATUSES[status],
        attempt,
        size,
        None if process is None else Claim(process, run),
        bool(cancel),
        request_id,
        fingerprint,
        bool(refused),
        finish_reason,
        failure,
        _usage(counts),
        metadata,
    )


def encode_message(row: MessageRecord) -> Row:
    content = row.content
    parts: list[dict[str, Any]] = [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in content.tool_calls
    ]
    if content.tool_call_id is not None:
        parts.append({"type": "tool_result", "id": content.tool_call_id, "error": content.is_error})
    if content.reasoning:
        parts.append({"type": "reasoning", "text": content.reasoning})
    if content.opaque is not None:
        parts.append({"type": "opaque", "value": dict(content.opaque)})
    encoded = json.dumps(parts, separators=(",", ":")) if parts else None
    return (*row[:4], content.role.value, content.text, encoded, row.metadata)


def decode_message(row: Row) -> MessageRecord:
    turn, seq, attempt, created_at, role, text, parts, metadata = row
    fields: dict[str, Any] = {}
    for part in json.loads(parts) if parts else ():
        match part["type"]:
            case "tool_call":
                call = ToolCall(part["id"], part["name"], part["arguments"])
                fields["tool_calls"] = (*fields.get("tool_calls", ()), call)
            case "tool_result":
                fields.update(tool_call_id=part["id"], is_error=part["error"])
            case "reasoning":
                fields["reasoning"] = part["text"]
            case "opaque":
                fields["opaque"] = part["value"]
    content = PromptMessage(_ROLES[role], text, **fields)
    return MessageRecord(turn, seq, attempt, created_at, content, metadata)
