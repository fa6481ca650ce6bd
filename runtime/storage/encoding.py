"""The stored form of records: rows of plain values, by name. docs/storage.md describes it.

A field that format 1 did not have may be null or missing in any row. So it is read with a
default, and its default is written as null.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.errors import ErrorKind
from runtime.values.keys import SessionKey
from runtime.values.messages import (
    NO_USAGE,
    PromptMessage,
    Role,
    ToolCall,
    TurnStatus,
    Usage,
    part_from_json,
    part_to_json,
)
from runtime.values.records import (
    Claim,
    Failure,
    Fit,
    MessageRecord,
    NoteRecord,
    SessionRecord,
    TurnRecord,
    Unclaimed,
)
from runtime.values.reminders import dump_reminders, load_reminders
from runtime.values.replaced import NONE_REPLACED, Replaced

Row = Mapping[str, Any]
# What decoding raises for a row that is not as we stored it.
UNDECODABLE = (ValueError, LookupError, TypeError, AttributeError)

# A control character. It sorts before every character that a part of a key can hold.
_SEPARATOR = "\x1f"
# The stored status of a turn that is queued and has no claim. The schema's CHECK requires a claim
# of every row whose status is "queued".
_SUSPENDED = "suspended"
_NOTE = "note"
_STATUSES = {status.value: status for status in TurnStatus} | {_SUSPENDED: TurnStatus.QUEUED}
_ROLES = {role.value: role for role in Role}


def to_path(key: SessionKey) -> str:
    return _SEPARATOR.join((key.tenant, key.user, key.source, key.conversation))


def to_key(path: str) -> SessionKey:
    return SessionKey(*path.split(_SEPARATOR))


def path_range(
    owner: Sequence[str], after: SessionKey | None = None, after_tenant: str | None = None
) -> tuple[str, str | None]:
    """Bound the paths that begin with the parts in `owner`, and follow `after` and `after_tenant`.

    The lower bound is included. The upper bound is excluded, and is None if there is no owner.
    """
    past_separator = chr(ord(_SEPARATOR) + 1)
    low, high = "", None
    if owner:
        prefix = _SEPARATOR.join(owner)
        low, high = prefix + _SEPARATOR, prefix + past_separator
    if after is not None:
        low = max(low, to_path(after) + _SEPARATOR)
    if after_tenant is not None:
        low = max(low, after_tenant + past_separator)
    return low, high


def _encode_usage(usage: Usage) -> Row:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
    }


def _decode_usage(row: Row) -> Usage:
    counts = row["input_tokens"], row["output_tokens"], row["cached_tokens"]
    return Usage(*counts) if any(counts) else NO_USAGE


def encode_session(session: SessionRecord) -> Row:
    return {
        "id": session.id,
        "path": to_path(session.key),
        "created_at": session.created_at,
        "updated_at": session.updated_at,
        "title": session.title,
        "last_turn": session.last_turn,
        "head": session.head,
        "revision": session.revision,
        "cut": session.cut,
        "summary_in_use": session.summary_in_use,
        "latest_summary": session.latest_summary,
        **_encode_usage(session.usage),
        "replaced": " ".join(map(str, session.replaced.bounds)) or None,
        "effects": session.effects or None,
        "reminders": dump_reminders(session.reminders) if session.reminders else None,
    }


def decode_session(row: Row, key: SessionKey | None = None) -> SessionRecord:
    """A caller that has the session's `key` passes it, to save parsing and checking the path."""
    return SessionRecord(
        id=row["id"],
        key=key or to_key(row["path"]),
        created_at=row["created_at"],
        updated_at=row["updated_at"],
        title=row["title"],
        last_turn=row["last_turn"],
        head=row["head"],
        revision=row["revision"],
        cut=row["cut"],
        summary_in_use=row["summary_in_use"],
        latest_summary=row["latest_summary"],
        usage=_decode_usage(row),
        replaced=_decode_replaced(row["replaced"]) if row.get("replaced") else NONE_REPLACED,
        effects=row.get("effects") or 0,
        reminders=load_reminders(row["reminders"]) if row.get("reminders") else (),
    )


def _decode_replaced(text: str) -> Replaced:
    bounds = tuple(map(int, text.split()))
    if len(bounds) % 2:
        raise ValueError("A span of replaced turns has no end.")
    return Replaced(bounds)


def encode_turn(turn: TurnRecord) -> Row:
    process, run = turn.claim or (None, None)
    return {
        "number": turn.number,
        "status": _SUSPENDED if turn.is_suspended else turn.status.value,
        "attempt": turn.attempt,
        "size": turn.size,
        "process": process,
        "run": run,
        "cancel_requested": turn.cancel_requested,
        "request_id": turn.request_id,
        "fingerprint": turn.fingerprint,
        "refused": turn.refused,
        "finish_reason": turn.finish_reason,
        "failure": json.dumps(turn.failure._asdict()) if turn.failure else None,
        **_encode_usage(turn.usage),
        "metadata": turn.metadata,
        "resume": turn.resume,
        "options": turn.options,
        "deaths": turn.deaths or None,
        "wake_at": turn.wake_at,
        "adopter": turn.adopter,
        "fit": json.dumps(turn.fit._asdict()) if turn.fit else None,
        "replaces": turn.replaces,
        "burst_at": turn.burst_at,
        "merged_into": turn.merged_into,
        "awaits_user": turn.awaits_user or None,
    }


def decode_turn(row: Row) -> TurnRecord:
    return TurnRecord(
        number=row["number"],
        status=_STATUSES[row["status"]],
        attempt=row["attempt"],
        size=row["size"],
        claim=None if row["process"] is None else Claim(row["process"], row["run"]),
        cancel_requested=bool(row["cancel_requested"]),
        request_id=row["request_id"],
        fingerprint=row["fingerprint"],
        refused=bool(row["refused"]),
        finish_reason=row["finish_reason"],
        failure=None if row["failure"] is None else _decode_failure(row["failure"]),
        usage=_decode_usage(row),
        metadata=row["metadata"],
        resume=row.get("resume"),
        options=row.get("options"),
        deaths=row.get("deaths") or 0,
        wake_at=row.get("wake_at"),
        adopter=row.get("adopter"),
        fit=Fit(**json.loads(row["fit"])) if row.get("fit") else None,
        replaces=row.get("replaces"),
        burst_at=row.get("burst_at"),
        merged_into=row.get("merged_into"),
        awaits_user=bool(row.get("awaits_user")),
    )


def _decode_failure(text: str) -> Failure:
    fields = json.loads(text)
    kind = fields["kind"] and ErrorKind(fields["kind"])
    return Failure(fields["message"], kind, fields["retryable"])


def encode_message(record: MessageRecord | NoteRecord) -> Row:
    """Messages and notes share one table, and one sequence within their turn."""
    if isinstance(record, NoteRecord):
        role, text, metadata = _NOTE, "", None
        parts = [{"type": _NOTE, "kind": record.kind, "data": dict(record.data)}]
    else:
        role, text, metadata = record.content.role.value, record.content.text, record.metadata
        parts = _encode_parts(record.content)
    return {
        "turn": record.turn,
        "seq": record.seq,
        "attempt": record.attempt,
        "created_at": record.created_at,
        "role": role,
        "text": text,
        "parts": json.dumps(parts, separators=(",", ":")) if parts else None,
        "metadata": metadata,
    }


def decode_message(row: Row) -> MessageRecord | NoteRecord:
    place = row["turn"], row["seq"], row["attempt"], row["created_at"]
    parts: Sequence[Row] = json.loads(row["parts"]) if row["parts"] else ()
    if row["role"] == _NOTE:
        return NoteRecord(*place, parts[0]["kind"], parts[0]["data"])
    content = PromptMessage(_ROLES[row["role"]], row["text"], **_decode_parts(parts))
    return MessageRecord(*place, content, row["metadata"])


def _encode_parts(content: PromptMessage) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in content.tool_calls
    ]
    if content.tool_call_id is not None or content.is_error:
        parts.append({"type": "tool_result", "id": content.tool_call_id, "error": content.is_error})
    if content.reasoning:
        parts.append({"type": "reasoning", "text": content.reasoning})
    if content.opaque is not None:
        parts.append({"type": "opaque", "value": dict(content.opaque)})
    if content.author:
        parts.append({"type": "author", "name": content.author})
    if content.parts:
        parts += map(part_to_json, content.parts)
    return parts


def _decode_parts(parts: Sequence[Row]) -> dict[str, Any]:
    """Return the fields of a `PromptMessage`."""
    fields: dict[str, Any] = {}
    for part in parts:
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
            case "author":
                fields["author"] = part["name"]
            case _:
                fields["parts"] = (*fields.get("parts", ()), part_from_json(part))
    return fields


def encode_unclaimed(entry: Unclaimed) -> Row:
    return {
        "session_id": entry.session_id,
        "path": to_path(entry.key),
        "number": entry.number,
        "queue": entry.queue,
        "wake_at": entry.wake_at,
        "deaths": entry.deaths,
    }


def decode_unclaimed(row: Row) -> Unclaimed:
    return Unclaimed(
        key=to_key(row["path"]),
        session_id=row["session_id"],
        number=row["number"],
        queue=row["queue"],
        wake_at=row["wake_at"],
        deaths=row["deaths"],
    )
